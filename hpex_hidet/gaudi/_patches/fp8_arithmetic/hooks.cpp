// Stands in front of torch's built-in functions and methods, and hands Python the calls that concern FP8.
// It declares the little that it needs of CPython and torch, so it compiles without their headers.
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

struct Object {
    std::ptrdiff_t references;
    Object *type;
};
using Function = Object *(*)(Object *self, Object *args, Object *kwargs);
using VectorCall = Object *(*)(Object *callable, Object *const *values, std::size_t count, Object *names);
enum Flags { VARARGS = 1, KEYWORDS = 2, NOARGS = 4, STATIC = 32, FASTCALL = 128 };
struct MethodDef { const char *name; Function function; int flags; const char *doc; };
struct Tuple : Object { std::ptrdiff_t size; Object *items[1]; };
struct List : Object { std::ptrdiff_t size; Object **items; };
struct BuiltinFunction : Object { MethodDef *definition; Object *self, *module, *weak_references; VectorCall call; };
struct MethodDescriptor : Object { Object *owner, *name, *qualified_name; MethodDef *definition; };

extern "C" {
extern Object PyTuple_Type, PyList_Type, _Py_NoneStruct, _Py_TrueStruct, _Py_EllipsisObject, *PyExc_RuntimeError;
void Py_IncRef(Object *), Py_DecRef(Object *);
int PyType_IsSubtype(Object *, Object *), PyErr_ExceptionMatches(Object *);
int PyDict_Next(Object *, std::ptrdiff_t *, Object **, Object **), PyDict_SetItem(Object *, Object *, Object *);
Object *PyTuple_New(std::ptrdiff_t), *PyDict_New(), *PyBool_FromLong(long);
Object *PyObject_CallFunction(Object *, const char *, ...), *PyCFunction_NewEx(MethodDef *, Object *, Object *);
void PyErr_Fetch(Object **, Object **, Object **), PyErr_Restore(Object *, Object *, Object *);
void PyErr_NormalizeException(Object **, Object **, Object **);
}

// `hooks.py` has the same fields, and describes them.
struct Torch {
    Object *base_type, *usual_types[2];
    std::size_t tensor_offset, dtype_offset;
    std::uint16_t codes[2];
    Object *dtypes[2], *is_arithmetic, *compute;
};

namespace {

constexpr int MOST_METHODS = 1024, MOST_FUNCTIONS = 2048;
enum class Role { UNKNOWN, ARITHMETIC, OTHER };

struct Hook {
    MethodDef definition;  // first, so that a function's definition is its hook
    Function original;
    Object *callable;
    bool is_method;
    Role role;
};

Torch torch;
Hook methods[MOST_METHODS], functions[MOST_FUNCTIONS];
int method_count, function_count;

bool is_tensor(Object *value) {
    Object *type = value->type;
    return type == torch.usual_types[0] || type == torch.usual_types[1] || PyType_IsSubtype(type, torch.base_type);
}

bool is_fp8(Object *tensor) {
    const char *cpp_tensor = *(char **)((char *)tensor + torch.tensor_offset);
    const auto code = *(std::uint16_t *)(cpp_tensor + torch.dtype_offset);
    return code == torch.codes[0] || code == torch.codes[1];
}

// It stops at the first item that is no tensor, as a list may be a long one of numbers.
bool any_is_fp8(Object **items, std::ptrdiff_t size) {
    for (std::ptrdiff_t i = 0; i < size && is_tensor(items[i]); ++i)
        if (is_fp8(items[i])) return true;
    return false;
}

bool names_fp8(Object *value) {
    if (is_tensor(value)) return is_fp8(value);
    if (value->type == &PyTuple_Type) return any_is_fp8(((Tuple *)value)->items, ((Tuple *)value)->size);
    if (value->type == &PyList_Type) return any_is_fp8(((List *)value)->items, ((List *)value)->size);
    return value == torch.dtypes[0] || value == torch.dtypes[1];
}

bool concerns_fp8(Object *args, Object *kwargs) {
    for (std::ptrdiff_t i = 0; args && i < ((Tuple *)args)->size; ++i)
        if (names_fp8(((Tuple *)args)->items[i])) return true;
    Object *value;
    for (std::ptrdiff_t position = 0; kwargs && PyDict_Next(kwargs, &position, nullptr, &value);)
        if (names_fp8(value)) return true;
    return false;
}

Object *or_none(Object *value) { return value ? value : &_Py_NoneStruct; }

// Gives false if Python leaves the call to torch. Otherwise `result` is its result, or null after an error.
bool is_computed(Hook &hook, Object *self, Object *args, Object *kwargs, Object *error, Object *&result) {
    result = PyObject_CallFunction(
        torch.compute, "OOOOO", hook.callable, or_none(hook.is_method ? self : nullptr), or_none(args),
        or_none(kwargs), or_none(error));
    if (result != &_Py_EllipsisObject) return true;
    Py_DecRef(result);
    return false;
}

Object *after_refusal(Hook &hook, Object *self, Object *args, Object *kwargs) {
    Object *type, *error, *traceback, *result;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (!is_computed(hook, self, args, kwargs, error, result)) {
        PyErr_Restore(type, error, traceback);
        return nullptr;
    }
    Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback);
    return result;
}

Object *call_with_fp8(Hook &hook, Object *self, Object *args, Object *kwargs) {
    if (hook.role == Role::UNKNOWN) {
        Object *answer = PyObject_CallFunction(torch.is_arithmetic, "s", hook.definition.name);
        if (!answer) return nullptr;
        hook.role = answer == &_Py_TrueStruct ? Role::ARITHMETIC : Role::OTHER;
        Py_DecRef(answer);
    }
    Object *result;
    if (hook.role == Role::ARITHMETIC && is_computed(hook, self, args, kwargs, nullptr, result)) return result;
    if ((result = hook.original(self, args, kwargs)) || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return result;
    return after_refusal(hook, self, args, kwargs);
}

[[gnu::noinline]] Object *call(Object *self, Object *args, Object *kwargs, Hook &hook) {
    if (hook.definition.flags == NOARGS) args = kwargs = nullptr;  // the caller passed no third argument
    if ((hook.is_method && is_tensor(self) && is_fp8(self)) || concerns_fp8(args, kwargs))
        return call_with_fp8(hook, self, args, kwargs);
    return hook.original(self, args, kwargs);
}

// A method is not told which one it is, so each has an entry point of its own.
template <int index> Object *call_method(Object *self, Object *args, Object *kwargs) {
    return call(self, args, kwargs, methods[index]);
}

template <int... indices> constexpr auto entry_points(std::integer_sequence<int, indices...>) {
    return std::array<Function, sizeof...(indices)>{call_method<indices>...};
}

// A function's hash comes from its entry point, which must therefore stay. So this packs the arguments for it.
Object *call_function(Object *callable, Object *const *values, std::size_t count_and_flag, Object *names) {
    const std::ptrdiff_t count = count_and_flag & (SIZE_MAX >> 1), named = names ? ((Tuple *)names)->size : 0;
    Object *args = PyTuple_New(count), *kwargs = named && args ? PyDict_New() : nullptr, *result = nullptr;
    bool is_packed = args && (kwargs || !named);
    for (std::ptrdiff_t i = 0; is_packed && i < count; ++i) Py_IncRef(((Tuple *)args)->items[i] = values[i]);
    for (std::ptrdiff_t i = 0; is_packed && i < named; ++i)
        is_packed = !PyDict_SetItem(kwargs, ((Tuple *)names)->items[i], values[count + i]);
    auto *function = (BuiltinFunction *)callable;
    Hook &hook = *reinterpret_cast<Hook *>(function->definition);
    if (is_packed) result = call(hook.definition.flags & STATIC ? nullptr : function->self, args, kwargs, hook);
    Py_DecRef(args), Py_DecRef(kwargs);
    return result;
}

Object *concerns_fp8_for_python(Object *, Object *const *args_and_kwargs, std::ptrdiff_t) {
    return PyBool_FromLong(concerns_fp8(args_and_kwargs[0], args_and_kwargs[1]));
}

}  // namespace

// Returns a built-in function that says whether a tuple and a dict of arguments concern FP8.
extern "C" Object *start(const Torch *given) {
    static MethodDef definition{"concerns_fp8", (Function)concerns_fp8_for_python, FASTCALL, nullptr};
    torch = *given;
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

// These two give each callable a copy of its definition, as torch's may be read-only. They return whether all fitted.
extern "C" bool hook_methods(List *descriptors) {
    static constexpr auto ENTRY_POINTS = entry_points(std::make_integer_sequence<int, MOST_METHODS>());
    if (method_count + descriptors->size > MOST_METHODS) return false;
    for (std::ptrdiff_t i = 0; i < descriptors->size; ++i) {
        auto *method = (MethodDescriptor *)descriptors->items[i];
        const MethodDef &old = *method->definition;
        if (old.flags != (VARARGS | KEYWORDS) && old.flags != NOARGS) continue;
        Hook &hook = methods[method_count] = {old, old.function, method, true};
        hook.definition.function = ENTRY_POINTS[method_count++];
        method->definition = &hook.definition;
    }
    return true;
}

extern "C" bool hook_functions(List *builtins) {
    if (function_count + builtins->size > MOST_FUNCTIONS) return false;
    for (std::ptrdiff_t i = 0; i < builtins->size; ++i) {
        auto *function = (BuiltinFunction *)builtins->items[i];
        const MethodDef &old = *function->definition;
        if ((old.flags & ~STATIC) != (VARARGS | KEYWORDS) || function->call) continue;
        Hook &hook = functions[function_count++] = {old, old.function, function, false};
        function->definition = &hook.definition;
        function->call = call_function;
    }
    return true;
}
