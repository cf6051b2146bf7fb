// Replays a tape on the CPU. Each step launches a kernel directly where it can, and otherwise calls torch's dispatcher.
//
// `binding.py` says what the fields mean. A program never changes, and each replay has registers of its own.

namespace at {
TORCH_API int get_num_threads();
}

namespace {

constexpr int NONE = -1;
constexpr c10::DispatchKeySet ON_CPU(c10::DispatchKey::CPU);

struct Layout {
    c10::ScalarType dtype;
    std::vector<int64_t> size, stride;
    int64_t offset;
    bool is_conj, is_neg;

    explicit Layout(Python fields)
        : dtype(fields[0].value(c10::ScalarTypeType::get()).toScalarType()), size(fields[1].each<int64_t>()),
          stride(fields[2].each<int64_t>()), offset(fields[3].integer()), is_conj(fields[4].flag()),
          is_neg(fields[5].flag()) {}

    int64_t itemsize() const { return c10::elementSize(dtype); }

    bool describes(const Tensor &tensor) const {
        return tensor.scalar_type() == dtype && tensor.sizes() == size && tensor.strides() == stride;
    }

    Tensor over(const c10::Storage &storage, int64_t moved_bytes) const {
        const int64_t start = offset + moved_bytes / itemsize() - (moved_bytes % itemsize() < 0);
        const size_t end = at::detail::computeStorageNbytes(size, stride, itemsize(), start);
        TORCH_CHECK(start >= 0 && end <= storage.nbytes(), "the replay needs ", end, " bytes for a tensor of shape ",
                    c10::IntArrayRef(size), ", but its storage has ", storage.nbytes());
        const caffe2::TypeMeta type = c10::scalarTypeToTypeMeta(dtype);
        auto view = c10::make_intrusive<c10::TensorImpl>(c10::Storage(storage), ON_CPU, type);
        view->set_sizes_and_strides(size, stride, start);
        if (is_conj) view->_set_conj(true);
        if (is_neg) view->_set_neg(true);
        return Tensor(std::move(view));
    }
};

struct Register {
    Tensor tensor;
    StorageImpl *storage = nullptr;  // null if the tensor is not laid out as recorded, and so no launch may take it
    int64_t moved_bytes = 0;         // along its storage, since the recording
    bool is_from_launch = false;

    bool is_spare() const { return is_from_launch && tensor.use_count() == 1 && tensor.storage().use_count() == 1; }
};

struct Frame {
    const std::vector<Layout> &layouts;
    std::vector<Register> registers;
    Stack stack;

    explicit Frame(const std::vector<Layout> &layouts) : layouts(layouts), registers(layouts.size()) {}

    void put(int number, Tensor tensor) {
        const Layout &layout = layouts[number];
        StorageImpl *storage = layout.describes(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr;
        const int64_t moved_bytes = (tensor.storage_offset() - layout.offset) * layout.itemsize();
        registers[number] = {std::move(tensor), storage, moved_bytes};
    }
};

// ---- Through the dispatcher

struct Operand {
    int number;
    Tensor held;
    std::optional<Layout> layout;

    explicit Operand(Python fields) : number(fields[0].integer()) {
        if (!fields[1].is_none()) held = fields[1].tensor();
        if (!fields[2].is_none()) layout.emplace(fields[2]);
    }

    Tensor in(const Frame &frame) const {
        if (number == NONE) return layout ? layout->over(held.storage(), 0) : held;
        const Register &base = frame.registers[number];
        return layout ? layout->over(base.tensor.storage(), base.moved_bytes) : base.tensor;
    }
};

template <class What> struct Placed {
    int position, item;
    What what;

    explicit Placed(Python pair) : position(pair[0][0].integer()), item(pair[0][1].integer()), what(pair[1]) {}
};

struct Result {
    int number;
    explicit Result(Python number) : number(number.integer()) {}
};

struct Call {
    c10::OperatorHandle op;
    Stack arguments;
    std::vector<Placed<Operand>> operands;
    std::vector<Placed<Result>> results;
    std::vector<int> written;
    bool grad_mode, checks_shapes, gives_storage;

    explicit Call(Python fields)
        : op(c10::Dispatcher::singleton().findSchemaOrThrow(fields[0].text(), fields[1].text())),
          operands(fields[3].each<Placed<Operand>>()), results(fields[4].each<Placed<Result>>()),
          written(fields[5].each<int>()), grad_mode(fields[6].flag()), checks_shapes(fields[7].flag()),
          gives_storage(fields[8].flag()) {
        const std::vector<c10::Argument> &declared = op.schema().arguments();
        for (const c10::Argument &argument : declared) arguments.push_back(argument.default_value().value_or(IValue()));
        const torch::jit::ToIValueAllowNumbersAsTensors as_in_the_recording(true);
        for (Python given : fields[2].each<Python>()) {
            const int position = given[0].integer();
            arguments.at(position) = given[1].value(declared.at(position).real_type(), declared.at(position).N());
        }
        for (const auto &operand : operands) {
            if (operand.item == NONE) arguments[operand.position] = IValue();
        }
    }

    void run(Frame &frame) const {
        Stack &stack = frame.stack;
        push_arguments(frame);
        // Gaudi mode takes a written tensor that Python has never seen for an op's own, and would change its side.
        c10::SmallVector<c10::Allocator *, 4> sides;
        for (int number : written) sides.push_back(frame.registers[number].tensor.storage().allocator());
        c10::GradMode::set_enabled(grad_mode);
        op.callBoxed(stack);
        for (size_t n = 0; n < written.size(); ++n) {
            frame.registers[written[n]].tensor.storage().unsafeGetStorageImpl()->set_allocator(sides[n]);
        }
        for (const auto &[position, item, result] : results) {
            IValue &value = stack.at(position);
            keep(frame, result.number, (item == NONE ? std::move(value) : value.toList().get(item)).toTensor());
        }
        stack.clear();
    }

  private:
    void push_arguments(Frame &frame) const {
        Stack &stack = frame.stack = arguments;
        for (const auto &[position, item, operand] : operands) {
            IValue &argument = stack[position];
            if (item != NONE && argument.is(arguments[position])) argument = argument.toList().copy();
            if (item == NONE) argument = operand.in(frame);
            else argument.toList().set(item, operand.in(frame));
        }
    }

    void keep(Frame &frame, int number, Tensor result) const {
        const Layout &recorded = frame.layouts[number];
        if (checks_shapes && result.sizes() != recorded.size) {
            const c10::OperatorName &name = op.operator_name();
            const size_t colons = name.name.find("::");
            TORCH_CHECK(false, "the replay stopped at ", name.name.substr(0, colons), ".", name.name.substr(colons + 2),
                        ".", name.overload_name.empty() ? "default" : name.overload_name, ": it gave shape ",
                        result.sizes(), ", captured as ", c10::IntArrayRef(recorded.size));
        }
        frame.put(number, gives_storage ? recorded.over(result.storage(), 0) : std::move(result));
    }
};

// ---- Straight to a kernel

struct Allocation {
    int number;
    c10::Allocator *allocator;
    int spare;
    bool is_zeroed;

    explicit Allocation(Python fields)
        : number(fields[0].integer()), allocator(fields[1].tensor().storage().allocator()), spare(fields[2].integer()),
          is_zeroed(fields[3].flag()) {}

    void run(Frame &frame) const {
        Register &made = frame.registers[number];
        if (spare != NONE) made = std::exchange(frame.registers[spare], {});
        if (!made.is_spare()) {
            const Layout &as = frame.layouts[number];
            made.tensor = at::detail::empty_strided_generic(as.size, as.stride, allocator, ON_CPU, as.dtype);
            made.storage = made.tensor.storage().unsafeGetStorageImpl();
            made.moved_bytes = 0, made.is_from_launch = true;
        }
        if (is_zeroed && made.storage->nbytes()) std::memset(made.storage->mutable_data(), 0, made.storage->nbytes());
    }
};

struct Pointer {
    int word, number;
    StorageImpl *held;  // which the step's call keeps alive
    int64_t first_byte, end_byte, misalignment;

    explicit Pointer(Python fields)
        : word(fields[0].integer()), number(fields[1].integer()),
          held(fields[2].is_none() ? nullptr : fields[2].tensor().storage().unsafeGetStorageImpl()),
          first_byte(fields[3].integer()), end_byte(fields[4].integer()), misalignment(fields[5].integer()) {}

    // Zero unless the memory is all there, and aligned as it was for the plan.
    uintptr_t in(const Frame &frame) const {
        StorageImpl *storage = held ? held : frame.registers[number].storage;
        const int64_t moved = held ? 0 : frame.registers[number].moved_bytes;
        if (!storage || first_byte + moved < 0 || end_byte + moved > int64_t(storage->nbytes())) return 0;
        const uintptr_t address = uintptr_t(storage->mutable_data()) + first_byte + moved;
        return address % 16 == misalignment ? address : 0;
    }
};

struct Launch {
    uintptr_t address;
    bool may_decline;
    std::vector<uint64_t> words;
    std::vector<Allocation> allocations;
    std::vector<Pointer> pointers;

    explicit Launch(Python fields)
        : address(fields[0].integer()), may_decline(fields[1].flag()), words(PyBytes_Size(fields[2].object) / 8),
          allocations(fields[3].each<Allocation>()), pointers(fields[4].each<Pointer>()) {
        std::memcpy(words.data(), PyBytes_AsString(fields[2].object), 8 * words.size());
    }

    bool run(Frame &frame, int threads) const {
        for (const Allocation &allocation : allocations) allocation.run(frame);
        c10::SmallVector<uint64_t, 128> packed(words.begin(), words.end());
        for (const Pointer &pointer : pointers) {
            if (!(packed[pointer.word] = pointer.in(frame))) return false;
        }
        if (may_decline) return reinterpret_cast<bool (*)(int, void *)>(address)(threads, packed.data());
        reinterpret_cast<void (*)(int, void *)>(address)(threads, packed.data());
        return true;
    }
};

// ---- The whole replay

struct Step {
    std::optional<Launch> launch;
    std::unique_ptr<Call> call;
    std::vector<int> cleared;

    explicit Step(Python fields) : call(new Call(fields[1])), cleared(fields[2].each<int>()) {
        if (!fields[0].is_none()) launch.emplace(fields[0]);
    }
};

struct Warnings : c10::WarningHandler {
    std::vector<std::string> messages;
    void process(const c10::Warning &warning) override { messages.push_back(warning.msg()); }
};

// The tape holds what autograd, autocast and `__torch_function__` made of the ops, so none of them may act again.
struct AsRecorded {
    using Functions = at::impl::PythonTorchFunctionTLS;

    const c10::AutoGradMode grad_mode{false};
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const c10::impl::ExcludeDispatchKeyGuard without_autocast{c10::autocast_dispatch_keyset};
    const at::impl::TorchFunctionDisabledState functions = Functions::get_disabled_state();

    AsRecorded() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
    ~AsRecorded() { Functions::set_disabled_state(functions); }
};

struct Program {
    std::vector<Layout> layouts;
    int inputs;
    std::vector<Step> steps;
    std::vector<Operand> outputs;
    const int threads = at::get_num_threads();
    const bool is_deterministic = at::globalContext().deterministicAlgorithms();

    explicit Program(Python fields)
        : layouts(fields[0].each<Layout>()), inputs(fields[1].integer()), steps(fields[2].each<Step>()),
          outputs(fields[3].each<Operand>()) {}

    PyObject *call(Python given) const {
        if (is_watched() || !is_planned_for_now()) return new_reference(&_Py_NoneStruct);
        try {
            TORCH_CHECK(given.size() == inputs, "the replay takes ", inputs, " tensors, got ", given.size());
            Frame frame(layouts);
            for (int number = 0; number < inputs; ++number) {
                const Tensor &input = given[number].tensor();
                if (!is_plain(input)) return new_reference(&_Py_NoneStruct);
                frame.put(number, input);
            }
            Warnings warnings;
            void *thread = PyEval_SaveThread();
            const std::exception_ptr failure = run(frame, warnings);
            PyEval_RestoreThread(thread);
            for (const std::string &message : warnings.messages) {
                if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1)) return nullptr;
            }
            if (failure) std::rethrow_exception(failure);
            return results(frame);
        } catch (const std::exception &) {
            torch::translate_exception_to_python(std::current_exception());
            return nullptr;
        }
    }

  private:
    // By a profiler, or by a mode, a transform or a tracer, each of which turns on a key for the thread.
    static bool is_watched() {
        const uint64_t included = c10::impl::tls_local_dispatch_key_set().included_.raw_repr();
        return at::hasCallbacks() || included & ~c10::default_included_set.raw_repr();
    }

    // A gradient may be a wrapper, whose storage says nothing of its values.
    static bool is_plain(const Tensor &input) {
        return input.has_storage() && !input._is_zerotensor() && !input.key_set().has(c10::DispatchKey::Python);
    }

    bool is_planned_for_now() const {
        return threads == at::get_num_threads() && is_deterministic == at::globalContext().deterministicAlgorithms();
    }

    std::exception_ptr run(Frame &frame, Warnings &warnings) const {
        try {
            const c10::WarningUtils::WarningHandlerGuard collecting(&warnings);
            const AsRecorded as_recorded;
            for (const Step &step : steps) {
                if (!step.launch || !step.launch->run(frame, threads)) step.call->run(frame);
                for (int number : step.cleared) frame.registers[number] = {};
            }
            return nullptr;
        } catch (const std::exception &) {
            return std::current_exception();
        }
    }

    PyObject *results(const Frame &frame) const {
        Owned list(PyList_New(outputs.size()));
        for (size_t n = 0; list && n < outputs.size(); ++n) {
            PyList_SetItem(list.get(), n, THPVariable_Wrap(outputs[n].in(frame)));
        }
        return list.release();
    }
};

}  // namespace
