// The entry points. No header of ours includes anything, as they are all written into this file.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

using at::Tensor;
using c10::IValue;
using c10::StorageImpl;
using torch::jit::Stack;

#include "python.h"

#include "foreign.h"
#include "key.h"
#include "replay.h"
#include "tiny_ops.h"
#include "watch.h"

extern "C" {

void *tensor_address(PythonTensor *object) { return object->tensor.unsafeGetTensorImpl(); }

PyObject *bind_take_apart() { return as_function("take_apart", new TakeApart); }

PyObject *bind_watch(PyObject *description) { return as_function("has_changed", new Watch({description})); }

// None if the dispatcher lacks one of the ops, or cannot take one of the arguments.
PyObject *bind_replay(PyObject *description) {
    try {
        return as_function("replay", new Program({description}));
    } catch (const std::exception &) {
        PyErr_Clear();
        return new_reference(&_Py_NoneStruct);
    }
}
}
