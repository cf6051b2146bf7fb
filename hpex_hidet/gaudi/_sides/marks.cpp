// Where the card is the CPU, this keeps track of which tensors are on it, through every op on every thread.
//
// The mark is a storage's allocator, so views, parameters and resized tensors share it, and torch sees no difference.
// The ops are met at the key BackendSelect, which every call passes after autograd, modes and subclasses.

#define AT_PER_OPERATOR_HEADERS
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace at::autocast {  // Their header would double the time that this takes to compile.
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API void set_autocast_dtype(DeviceType, ScalarType);
}

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using c10::StorageImpl;
using torch::jit::Stack;

// These numbers are also in marks.py.
enum Mark { Unmarkable, Host, Card, Pinned };
enum Autocast { AsTorchSays, Off, BFloat16, Half };
constexpr int HOST_INDEX = 125, CARD_INDEX = 126;

// ---- Marks

struct MarkingAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override { return c10::GetAllocator(c10::kCPU)->allocate(bytes); }
    void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

auto *const card_allocator = new MarkingAllocator, *const pinned_allocator = new MarkingAllocator;

// Null for other devices, and for wrappers, which have no memory of their own.
StorageImpl *storage_of(const at::Tensor &tensor) {
    const c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    if (impl->is_sparse()) return storage_of(static_cast<const at::SparseTensorImpl *>(impl)->values());
    if (impl->is_sparse_compressed()) return storage_of(static_cast<const at::SparseCsrTensorImpl *>(impl)->values());
    StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
    return storage && storage->device_type() == c10::kCPU ? storage : nullptr;
}

Mark mark_of(const StorageImpl *storage) {
    if (!storage) return Unmarkable;
    return storage->allocator() == card_allocator ? Card : storage->allocator() == pinned_allocator ? Pinned : Host;
}

void set_mark(StorageImpl *storage, Mark mark) {
    if (!storage || mark_of(storage) == mark) return;
    storage->set_allocator(mark == Card ? card_allocator : mark == Pinned ? pinned_allocator : c10::GetAllocator(c10::kCPU));
}

// Then a write is the program's transfer. Otherwise it is an op that fills its own result, as `one_hot` does.
bool is_known_to_python(const at::Tensor &tensor, const StorageImpl *storage) {
    if (tensor.is_inference() || storage->pyobj_slot()->load_pyobj()) return true;  // inference views have no base
    const at::TensorBase &base = tensor.is_view() ? tensor._base() : tensor;
    return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() || base.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

// ---- A call's arguments

template <class Visit> void for_each_tensor(const IValue &value, const Visit &visit) {
    if (value.isTensor()) return visit(value.toTensor());
    if (!value.isList()) return;
    for (const IValue &item : value.toListRef()) for_each_tensor(item, visit);
}

struct Operands {
    bool are_on_card = false, are_all_marked = true;
    c10::SmallVector<const StorageImpl *, 8> on_host;
    Mark destination = Unmarkable;  // if the call names one

    explicit Operands(c10::ArrayRef<IValue> arguments) {
        for (const IValue &argument : arguments) {
            if (argument.isDevice()) add(argument.toDevice());
            for_each_tensor(argument, [this](const at::Tensor &tensor) { add(tensor); });
        }
    }

    void add(c10::Device device) {
        if (device.is_cpu()) destination = device.index() == CARD_INDEX ? Card : device.index() == HOST_INDEX ? Host : Unmarkable;
    }

    void add(const at::Tensor &tensor) {
        if (!tensor.defined()) return;
        const StorageImpl *storage = storage_of(tensor);
        if (mark_of(storage) == Card) are_on_card = true;
        else if (!storage || tensor.key_set().has(DispatchKey::Python)) are_all_marked = false;
        else on_host.push_back(storage);
    }

    bool include_on_host(const StorageImpl *storage) const {
        return std::find(on_host.begin(), on_host.end(), storage) != on_host.end();
    }
};

// A compiled graph allocates behind the dispatcher's back. While one runs for the card, all counts as the card's.
thread_local bool is_in_card_graph = false;

// ---- The card's generator

at::Generator *card_generator;

// Seeded alike, the two generators would give the same numbers: the card's noise would be the host's data.
void part_from_the_hosts_sequence(at::Generator &generator) {
    std::lock_guard<std::mutex> lock(generator.mutex());
    auto *impl = generator.get<at::CPUGeneratorImpl>();
    at::mt19937_data_pod state = impl->engine().data();
    if (bool is_newly_seeded = state.left_ == 1 && state.next_ == 0; !is_newly_seeded) return;
    at::mt19937 engine(state.seed_ ^ 0x9E3779B9);
    state.state_ = engine.data().state_;
    engine.set_data(state);
    impl->set_engine(engine);
}

// ---- The kernels

// One that takes another's place, and ends by calling it.
struct Interposed : c10::OperatorKernel {
    std::optional<c10::SafeKernelFunction> replaced;

    void go_on(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) const {
        if (replaced) return replaced->callBoxed(op, keys, stack);
        op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), stack);
    }
};

void follow_new_ops();

struct Following : Interposed {
    c10::SmallVector<size_t, 2> written;
    std::optional<size_t> generator;

    explicit Following(const c10::FunctionSchema &schema) {
        for (size_t position = 0; position < schema.arguments().size(); ++position) {
            const c10::Argument &argument = schema.arguments()[position];
            if (argument.alias_info() && argument.alias_info()->isWrite()) written.push_back(position);
            if (argument.type()->str() == "Generator?") generator = position;
        }
    }

    void operator()(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) {
        const size_t first = stack->size() - op.schema().arguments().size();
        IValue *arguments = stack->data() + first;
        const Operands operands(c10::ArrayRef<IValue>(arguments, stack->size() - first));
        const Mark side = operands.destination ? operands.destination : operands.are_on_card ? Card : Unmarkable;

        if (operands.destination) follow_new_ops();
        if (generator && (side == Card || is_in_card_graph)) draw_on_card(arguments[*generator]);
        if (side == Card && !operands.on_host.empty()) {
            for (size_t position : written) for_each_tensor(arguments[position], adopt);
        }

        go_on(op, keys, stack);

        for (size_t position = first; side && position < stack->size(); ++position) {
            for_each_tensor((*stack)[position], [&](const at::Tensor &result) {
                if (StorageImpl *storage = storage_of(result); !operands.include_on_host(storage)) set_mark(storage, side);
            });
        }
    }

    static void draw_on_card(IValue &generator) {
        if (generator.isNone()) generator = *card_generator;
        if (generator.toGenerator() == *card_generator) part_from_the_hosts_sequence(*card_generator);
    }

    static void adopt(const at::Tensor &tensor) {
        StorageImpl *storage = storage_of(tensor);
        if (mark_of(storage) == Host && !is_known_to_python(tensor, storage)) set_mark(storage, Card);
    }
};

// TorchScript asks whether a tensor is on the card as `is_pinned` for the card, which torch alone answers with false.
struct Answering : Interposed {
    void operator()(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) {
        const Operands operands(torch::jit::last(*stack, 2));
        if (operands.destination != Card) return go_on(op, keys, stack);
        torch::jit::drop(*stack, 2);
        stack->emplace_back(operands.are_on_card);
    }
};

thread_local Autocast host_autocast = AsTorchSays, card_autocast = AsTorchSays;

struct Autocasting : Interposed {
    void operator()(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) {
        const Operands operands(torch::jit::last(*stack, op.schema().arguments().size()));
        const bool is_on_card = operands.are_on_card || is_in_card_graph;
        const Autocast setting = is_on_card ? card_autocast : operands.are_all_marked ? host_autocast : AsTorchSays;
        if (setting == AsTorchSays) return replaced->callBoxed(op, keys, stack);
        if (setting == Off) {
            c10::impl::ExcludeDispatchKeyGuard without_autocast(DispatchKey::AutocastCPU);
            return op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::AutocastCPU), stack);
        }
        struct Restoring {
            at::ScalarType dtype = at::autocast::get_autocast_dtype(c10::kCPU);
            ~Restoring() { at::autocast::set_autocast_dtype(c10::kCPU, dtype); }
        } restoring;
        at::autocast::set_autocast_dtype(c10::kCPU, setting == Half ? at::kHalf : at::kBFloat16);
        replaced->callBoxed(op, keys, stack);
    }
};

// ---- Registration

template <class Kernel> void interpose(const OperatorHandle &op, DispatchKey key, std::unique_ptr<Kernel> kernel) {
    struct : c10::WarningHandler {
        void process(const c10::Warning &) override {}
    } silence;  // torch warns that a kernel is replaced
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    if (op.hasKernelForDispatchKey(key)) kernel->replaced.emplace(op.getComputedKernelForDispatchKey(key));
    auto function = c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel));
    new auto(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, function, {}, nullptr, "Gaudi mode"));
}

bool holds_tensors(const c10::Argument &argument) { return argument.type()->str().find("Tensor") != std::string::npos; }

// Views need no following, and every factory gets its memory from `empty` or `empty_strided`.
bool needs_following(const c10::FunctionSchema &schema, const Following &kernel) {
    const auto operands = std::count_if(schema.arguments().begin(), schema.arguments().end(), holds_tensors);
    if (!operands) return schema.name() == "aten::empty" || schema.name() == "aten::empty_strided";
    const auto is_new = [](const c10::Argument &result) { return holds_tensors(result) && !result.alias_info(); };
    const bool allocates = std::any_of(schema.returns().begin(), schema.returns().end(), is_new);
    return allocates || kernel.generator || (!kernel.written.empty() && operands > 1);
}

// Its calls come under the dispatcher's lock, so the ops wait here until the next transfer or factory.
struct NewOps : c10::OpRegistrationListener {
    std::mutex mutex;
    std::vector<c10::OperatorName> names;

    void onOperatorRegistered(const OperatorHandle &op) override {
        std::lock_guard<std::mutex> lock(mutex);
        names.push_back(op.operator_name());
    }
    void onOperatorDeregistered(const OperatorHandle &) override {}

    std::vector<c10::OperatorName> take() {
        std::lock_guard<std::mutex> lock(mutex);
        return std::exchange(names, {});
    }
} *new_ops;

void follow_new_ops() {
    for (const c10::OperatorName &name : new_ops->take()) {
        const auto op = c10::Dispatcher::singleton().findSchema(name);
        if (!op) continue;
        // An op in Python is made of other ops. Users define those again and again, with other arguments.
        const bool is_native = op->debug().find(".py:") == std::string::npos && op->debug().find("/dev/null") == std::string::npos;
        if (auto kernel = std::make_unique<Following>(op->schema()); is_native && needs_following(op->schema(), *kernel)) {
            interpose(*op, DispatchKey::BackendSelect, std::move(kernel));
        }
        if (is_native && op->hasKernelForDispatchKey(DispatchKey::AutocastCPU)) {
            interpose(*op, DispatchKey::AutocastCPU, std::make_unique<Autocasting>());
        }
    }
}

// A Python tensor: the header of every object, and then the tensor. `marks.py` checks that.
struct PythonTensor {
    void *header[2];
    at::Tensor tensor;
};

}  // namespace

extern "C" {

void start(c10::GeneratorImpl *generator) {
    card_generator = new at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
    new auto(c10::Dispatcher::singleton().addRegistrationListener(std::unique_ptr<NewOps>(new_ops = new NewOps)));
    follow_new_ops();
    const auto is_pinned = c10::Dispatcher::singleton().findSchemaOrThrow("aten::is_pinned", "");
    interpose(is_pinned, DispatchKey::BackendSelect, std::make_unique<Answering>());
}

void *tensor_address(PythonTensor *object) { return object->tensor.unsafeGetTensorImpl(); }
int tensor_mark(PythonTensor *object) { return mark_of(storage_of(object->tensor)); }
void set_tensor_mark(PythonTensor *object, Mark mark) { set_mark(storage_of(object->tensor), mark); }
int storage_mark(StorageImpl *storage) { return mark_of(storage); }
void set_storage_mark(StorageImpl *storage, Mark mark) { set_mark(storage, mark); }
void set_autocast(Autocast host, Autocast card) { host_autocast = host, card_autocast = card; }
void set_in_card_graph(bool is_in) { is_in_card_graph = is_in; }
}
