// Takes a call's arguments apart as `Tree` and `Arguments` do, for the common kinds of value.

namespace at::autocast {  // Their header would double the time that this takes to compile.
TORCH_API ScalarType get_autocast_dtype(DeviceType);
}

namespace {

// The key is some words, and the objects that Python must compare or keep alive. Each `add` says whether it could.
class Key {
    enum Tag { Value, PlainTensor, Seen, Tuple = 4, List, Object = 8, Rare, Dict };  // also in _trees.py
    static constexpr int DEEPEST = 64;

    PyObject *role_of;
    c10::SmallVector<int64_t, 128> words;
    Owned compared{PyList_New(1)}, tensors{PyList_New(0)}, objects{PyList_New(0)};
    ska::flat_hash_map<const void *, int64_t> numbers;  // of each object, and of the first tensor on each storage

    Tag tag_of(PyObject *value) const {
        PyObject *type = value->type;
        if (type == &PyLong_Type || type == &PyUnicode_Type || type == &PyFloat_Type) return Value;
        if (type == &PyBool_Type || value == &_Py_NoneStruct) return Value;
        if (type == &PyTuple_Type || type == &PyList_Type) return type == &PyList_Type ? List : Tuple;
        if (type == &PyDict_Type) return Dict;
        const Owned role(PyObject_CallOneArg(role_of, type));
        return role ? Tag(PyLong_AsLongLong(role.get())) : Rare;
    }

    bool compare(PyObject *value) { return !PyList_Append(compared.get(), value); }

    bool add_value(PyObject *value) {
        words.push_back(intptr_t(value->type));  // 1 == True
        if (value->type != &PyFloat_Type) return compare(value);
        words.push_back(std::bit_cast<int64_t>(PyFloat_AsDouble(value)));  // 0.0 == -0.0
        return true;
    }

    bool add_tensor(PyObject *object) {
        const Tensor &t = Python{object}.tensor();
        if (!t.has_storage() || t.layout() != c10::kStrided || t.is_nested() || t.is_quantized()) return false;
        if (t.is_meta() || t._is_zerotensor() || t.is_conj() || t.is_neg()) return false;
        const int64_t own = PyList_Size(tensors.get());
        if (PyList_Append(tensors.get(), object)) return false;
        const int64_t first = numbers.emplace(t.storage().unsafeGetStorageImpl(), own).first->second;
        const auto first_byte = [](const Tensor &it) { return it.storage_offset() * int64_t(it.itemsize()); };
        words.append({first, first_byte(t) - first_byte(Python{PyList_GetItem(tensors.get(), first)}.tensor())});
        words.append({int64_t(t.scalar_type()), int64_t(t.device().type()), t.device().index(), t.requires_grad()});
        words.push_back(t.dim());
        words.append(t.sizes().begin(), t.sizes().end());
        words.append(t.strides().begin(), t.strides().end());
        return true;
    }

    bool add_items(PyObject *items, ssize_t size, PyObject *(*item)(PyObject *, ssize_t), int depth) {
        words.push_back(size);
        for (ssize_t index = 0; index < size; ++index) {
            if (PyObject *value = item(items, index); !value || !add(value, depth + 1)) return false;
        }
        return true;
    }

    bool add_dict(PyObject *dict, int depth) {
        words.push_back(PyDict_Size(dict));
        PyObject *name, *value;
        for (ssize_t place = 0; PyDict_Next(dict, &place, &name, &value);) {
            if (!add(name, depth + 1)) return false;
        }
        for (ssize_t place = 0; PyDict_Next(dict, &place, &name, &value);) {
            if (!add(value, depth + 1)) return false;
        }
        return true;
    }

    bool add(PyObject *value, int depth) {
        const Owned alive(new_reference(value));  // other threads may run during `role_of`
        const Tag tag = depth < DEEPEST ? tag_of(value) : Rare;
        words.push_back(tag);
        if (tag == Rare) return false;
        if (tag == Value) return add_value(value);
        if (tag == Tuple) return compare(value->type) && add_items(value, PyTuple_Size(value), PyTuple_GetItem, depth);
        if (const auto [known, is_new] = numbers.emplace(value, PyList_Size(objects.get())); !is_new) {
            words.back() = Seen;
            words.push_back(known->second);
            return true;
        }
        if (PyList_Append(objects.get(), value)) return false;
        if (tag == PlainTensor) return add_tensor(value);
        if (tag == List) return add_items(value, PyList_Size(value), PyList_GetItem, depth);
        if (tag == Dict) return add_dict(value, depth);
        const Owned attributes(PyObject_GenericGetDict(value, nullptr));
        return attributes && compare(value->type) && add_dict(attributes.get(), depth);
    }

    void add_modes() {
        using Backend = at::Float32Backend;
        const at::Context &context = at::globalContext();
        const auto autocast = [](c10::DispatchKey key, c10::DeviceType device) {
            return c10::impl::tls_is_dispatch_key_excluded(key) ? -1 : int(at::autocast::get_autocast_dtype(device));
        };
        const auto precision = [&](Backend of, at::Float32Op op) { return int(context.float32Precision(of, op)); };
        words.append({
            c10::GradMode::is_enabled(),
            c10::InferenceMode::is_enabled(),
            autocast(c10::DispatchKey::AutocastCPU, c10::kCPU),
            autocast(c10::DispatchKey::AutocastCUDA, c10::kCUDA),
            int(c10::get_default_dtype_as_scalartype()),
            context.deterministicAlgorithms(),
            precision(Backend::CUDA, at::Float32Op::MATMUL),
            precision(Backend::CUDA, at::Float32Op::CONV),
            precision(Backend::MKLDNN, at::Float32Op::MATMUL),
            context.userEnabledMathSDP(),
            context.userEnabledFlashSDP(),
            context.userEnabledMemEfficientSDP(),
            context.userEnabledCuDNNSDP(),
            context.userEnabledCuDNN(),
            context.userEnabledMkldnn(),
        });
    }

  public:
    explicit Key(PyObject *role_of) : role_of(role_of) {}

    // The key, the tensors and the objects, or null.
    PyObject *of(PyObject *args, PyObject *kwargs) {
        if (!compared || !tensors || !objects) return nullptr;
        if (args->type != &PyTuple_Type || kwargs->type != &PyDict_Type) return nullptr;
        if (!add(args, 0) || !add_dict(kwargs, 0)) return nullptr;
        add_modes();
        PyObject *bytes = PyBytes_FromStringAndSize(reinterpret_cast<char *>(words.data()), 8 * words.size());
        if (!bytes) return nullptr;
        PyList_SetItem(compared.get(), 0, bytes);
        const Owned key(PyList_AsTuple(compared.get()));
        return key ? PyTuple_Pack(3, key.get(), tensors.get(), objects.get()) : nullptr;
    }
};

// From `args`, `kwargs` and `role_of`. It gives None where Python must take them apart.
struct TakeApart {
    PyObject *call(Python given) const {
        try {
            if (PyObject *parts = Key(given[2].object).of(given[0].object, given[1].object)) return parts;
        } catch (const std::exception &) {  // a tensor has no sizes, which Python will report
        }
        return PyErr_Occurred() ? nullptr : new_reference(&_Py_NoneStruct);
    }
};

}  // namespace
