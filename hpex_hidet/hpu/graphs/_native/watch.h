// Says what `State.has_changed` does. A model has thousands of dicts, so it looks only into those that were written.

extern "C" {  // since Python 3.12
__attribute__((weak)) int PyDict_AddWatcher(int (*)(int event, PyObject *dict, PyObject *, PyObject *));
__attribute__((weak)) int PyDict_Watch(int watcher, PyObject *dict);
}

namespace {

// A word that changes whenever the dict does, or null. It lasts as long as the dict.
const uint64_t *version_of(PyObject *dict) {
    struct Dict311 : PyObject {
        ssize_t size;
        uint64_t version;
    };
    if (!PyDict_AddWatcher) return &static_cast<Dict311 *>(dict)->version;

    constexpr int DEALLOCATED = 5;
    static auto &versions = *new std::unordered_map<PyObject *, uint64_t>;
    static const int watcher = PyDict_AddWatcher([](int event, PyObject *dict, PyObject *, PyObject *) {
        if (event == DEALLOCATED) versions.erase(dict);
        else ++versions[dict];
        return 0;
    });
    if (watcher >= 0 && !PyDict_Watch(watcher, dict)) return &versions[dict];
    PyErr_Clear();
    return nullptr;
}

// Something that Python can read or iterate over, and what that gave.
struct Reading {
    PyObject *source;
    bool is_container;
    std::vector<Python> answers;

    explicit Reading(Python fields)
        : source(fields[0].object), is_container(fields[1].flag()), answers(fields[2].each<Python>()) {}

    // If it is not, an error may be set.
    bool is_as_before(PyObject *is_same) const {
        const auto matches = [is_same](Python old, Owned now) {
            if (!now || now.get() == old.object) return bool(now);
            const Owned verdict(PyObject_CallFunctionObjArgs(is_same, old.object, now.get(), nullptr));
            return verdict && Python{verdict.get()}.flag();
        };
        if (!is_container) return matches(answers[0], Owned(PyObject_CallNoArgs(source)));
        const Owned items(PyObject_GetIter(source));
        for (Python old : answers) {
            if (!items || !matches(old, Owned(PyIter_Next(items.get())))) return false;
        }
        return items && !Owned(PyIter_Next(items.get())) && !PyErr_Occurred();
    }
};

struct Stamp {
    const uint64_t *version;  // of the one dict that the readings depend on, if there is one
    uint64_t last_found_good = UINT64_MAX;

    explicit Stamp(Python dict) : version(dict.is_none() ? nullptr : version_of(dict.object)) {}
};

struct Instance {
    PyObject *object, *type;
    explicit Instance(Python pair) : object(pair[0].object), type(pair[1].object) {}
};

struct WatchedTensor {
    const Tensor *tensor;  // in its Python object, which `swap_tensors` can give another
    const void *address;
    c10::DimVector size, stride;
    caffe2::TypeMeta dtype;
    bool requires_grad;

    explicit WatchedTensor(Python object)
        : tensor(&object.tensor()), address(tensor->const_data_ptr()), size(tensor->sizes()), stride(tensor->strides()),
          dtype(tensor->dtype()), requires_grad(tensor->requires_grad()) {}

    bool is_as_before() const {
        const Tensor &now = *tensor;
        if (now.dtype() != dtype || now.requires_grad() != requires_grad) return false;
        if (now.const_data_ptr() != address) return false;
        return now.sizes() == c10::IntArrayRef(size) && now.strides() == c10::IntArrayRef(stride);
    }
};

// It borrows every object from its description, which `watch.py` keeps.
struct Watch {
    std::vector<Stamp> stamps;
    std::vector<std::vector<Reading>> readings;  // for each stamp
    std::vector<Instance> instances;
    std::vector<WatchedTensor> tensors;
    PyObject *is_same;

    explicit Watch(Python fields)
        : stamps(fields[0].each<Stamp>()), instances(fields[2].each<Instance>()),
          tensors(fields[3].each<WatchedTensor>()), is_same(fields[4].object) {
        for (Python group : fields[1].each<Python>()) readings.push_back(group.each<Reading>());
    }

    PyObject *call(Python) {
        prefetch();
        const bool is_unchanged = are_readings_as_before() && are_objects_as_before();
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
        PyErr_Clear();  // something is gone, which running the code again will report
        return new_reference(is_unchanged ? &_Py_FalseStruct : &_Py_TrueStruct);
    }

  private:
    bool are_readings_as_before() {
        for (size_t number = 0; number < stamps.size(); ++number) {
            Stamp &stamp = stamps[number];
            const uint64_t version = stamp.version ? *stamp.version : 0;
            if (stamp.version && version == stamp.last_found_good) continue;
            for (const Reading &reading : readings[number]) {
                if (!reading.is_as_before(is_same)) return false;
            }
            stamp.last_found_good = version;
        }
        return true;
    }

    // A replay streams the weights through the caches, so each of these is far away. They can be fetched side by side.
    void prefetch() const {
        for (const WatchedTensor &it : tensors) __builtin_prefetch(it.tensor);
        for (const Stamp &stamp : stamps) __builtin_prefetch(stamp.version);
        for (const Instance &it : instances) __builtin_prefetch(it.object);
        for (const WatchedTensor &it : tensors) {
            const auto *start = reinterpret_cast<const char *>(it.tensor->unsafeGetTensorImpl());
            for (size_t byte = 0; byte < sizeof(c10::TensorImpl); byte += 64) __builtin_prefetch(start + byte);
        }
        for (const WatchedTensor &it : tensors) {
            __builtin_prefetch(it.tensor->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
            __builtin_prefetch(it.tensor->unsafeGetTensorImpl()->autograd_meta());
        }
    }

    bool are_objects_as_before() const {
        try {
            return std::ranges::all_of(instances, [](const Instance &it) { return it.object->type == it.type; }) &&
                   std::ranges::all_of(tensors, &WatchedTensor::is_as_before);
        } catch (const std::exception &) {  // a tensor has lost its memory, or is no longer dense
            return false;
        }
    }
};

}  // namespace
