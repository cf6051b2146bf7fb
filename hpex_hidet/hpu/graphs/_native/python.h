// The little that is needed of CPython and of torch's bindings. Their headers may be missing, and are slow to compile.

struct _object {
    ssize_t references;
    _object *type;
};
using PyObject = _object;
struct PyMethodDef {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *argument);
    int flags;
    const char *doc;
};
constexpr int TAKES_ONE_ARGUMENT = 8;

extern "C" {
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct, *PyExc_UserWarning, *PyExc_Exception;
extern PyObject PyBool_Type, PyLong_Type, PyFloat_Type, PyUnicode_Type, PyTuple_Type, PyList_Type, PyDict_Type;
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear();
long long PyLong_AsLongLong(PyObject *);
const char *PyUnicode_AsUTF8(PyObject *), *PyBytes_AsString(PyObject *);
ssize_t PyBytes_Size(PyObject *), PySequence_Size(PyObject *);
PyObject *PySequence_GetItem(PyObject *, ssize_t), *PyList_New(ssize_t);
int PyList_SetItem(PyObject *, ssize_t, PyObject *), PyErr_WarnEx(PyObject *, const char *, ssize_t);
int PyObject_IsTrue(PyObject *);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
void *PyCapsule_GetPointer(PyObject *, const char *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PyObject *PyObject_CallNoArgs(PyObject *), *PyObject_CallOneArg(PyObject *, PyObject *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_GetIter(PyObject *), *PyIter_Next(PyObject *), *PyErr_Occurred();
PyObject *PyObject_GenericGetDict(PyObject *, void *), *PyTuple_Pack(ssize_t, ...);
PyObject *PyBytes_FromStringAndSize(const char *, ssize_t), *PyTuple_GetItem(PyObject *, ssize_t);
PyObject *PyList_GetItem(PyObject *, ssize_t), *PyList_AsTuple(PyObject *);
ssize_t PyTuple_Size(PyObject *), PyList_Size(PyObject *), PyDict_Size(PyObject *);
int PyDict_Next(PyObject *, ssize_t *, PyObject **, PyObject **), PyList_Append(PyObject *, PyObject *);
int PyErr_ExceptionMatches(PyObject *);
double PyFloat_AsDouble(PyObject *);
void *PyEval_SaveThread(), PyEval_RestoreThread(void *);
}

namespace pybind11 {
struct handle {
    PyObject *object;
};
}  // namespace pybind11

PyObject *THPVariable_Wrap(const at::TensorBase &);

namespace torch {
void translate_exception_to_python(const std::exception_ptr &);

namespace jit {
c10::IValue toIValue(pybind11::handle, const c10::TypePtr &, std::optional<int32_t> length);

struct ToIValueAllowNumbersAsTensors {
    bool before;
    ToIValueAllowNumbersAsTensors(bool);
    ~ToIValueAllowNumbersAsTensors();
};
}  // namespace jit
}  // namespace torch

namespace {

// A Python tensor: the header of every object, and then the tensor. `library.py` checks that.
struct PythonTensor : PyObject {
    at::Tensor tensor;
};

struct Release {
    void operator()(PyObject *object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// A borrowed part of a description.
struct Python {
    PyObject *object;

    Python operator[](ssize_t index) const {
        PyObject *item = PySequence_GetItem(object, index);
        Py_DecRef(item);  // a list or a tuple keeps it
        return {item};
    }
    ssize_t size() const { return PySequence_Size(object); }
    bool is_none() const { return object == &_Py_NoneStruct; }
    bool flag() const { return PyObject_IsTrue(object); }
    int64_t integer() const { return PyLong_AsLongLong(object); }
    const char *text() const { return PyUnicode_AsUTF8(object); }
    const at::Tensor &tensor() const { return static_cast<PythonTensor *>(object)->tensor; }
    c10::IValue value(const c10::TypePtr &type, std::optional<int32_t> length = {}) const {
        return torch::jit::toIValue({object}, type, length);
    }

    template <class Item> std::vector<Item> each() const {
        std::vector<Item> items;
        items.reserve(size());
        for (ssize_t index = 0; index < size(); ++index) {
            if constexpr (std::is_integral_v<Item>) items.push_back((*this)[index].integer());
            else items.emplace_back((*this)[index]);
        }
        return items;
    }
};

PyObject *new_reference(PyObject *object) { return Py_IncRef(object), object; }

// A built-in function that owns `callee`, and gives `callee->call(argument)`.
template <class Callee> PyObject *as_function(const char *name, Callee *callee) {
    static constexpr auto held = [](PyObject *it) { return static_cast<Callee *>(PyCapsule_GetPointer(it, nullptr)); };
    static constexpr auto call = [](PyObject *self, PyObject *argument) { return held(self)->call({argument}); };
    static PyMethodDef definition{name, call, TAKES_ONE_ARGUMENT, nullptr};
    PyObject *capsule = PyCapsule_New(callee, nullptr, [](PyObject *self) { delete held(self); });
    PyObject *function = PyCFunction_NewEx(&definition, capsule, nullptr);
    Py_DecRef(capsule);
    return function;
}

}  // namespace
