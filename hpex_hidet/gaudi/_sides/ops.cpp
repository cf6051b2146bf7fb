// Where the card is the CPU, this passes the marks of an op's operands on to its results, on every thread.
//
// It meets the ops at the key BackendSelect, which each call passes after autograd, modes and subclasses. It also gives
// them their side's generator and autocast.

#define AT_PER_OPERATOR_HEADERS
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/clamp_min_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/nll_loss_backward_ops.h>
#include <ATen/ops/nll_loss_forward_ops.h>
#include <ATen/ops/ones_like_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/select_backward_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/threshold_backward_ops.h>

#include "marks.h"

namespace at::autocast {  // Their header would double the time that this takes to compile.
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API void set_autocast_dtype(DeviceType, ScalarType);
}

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;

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

void draw_on_card(IValue &generator) {
    if (generator.isNone()) generator = *card_generator;
    if (generator.toGenerator() == *card_generator) part_from_the_hosts_sequence(*card_generator);
}

// ---- The kernels

constexpr DispatchKeySet BELOW(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

// One that may take another's place, and ends by calling it.
struct Interposed : c10::OperatorKernel {
    std::optional<c10::SafeKernelFunction> replaced;

    void go_on(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) const {
        replaced ? replaced->callBoxed(op, keys, stack) : op.redispatchBoxed(keys & BELOW, stack);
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
        const size_t count = op.schema().arguments().size(), first = stack->size() - count;
        const Operands operands(torch::jit::last(*stack, count));
        if (operands.destination) follow_new_ops();
        if (generator && (operands.side() == Card || is_in_card_graph)) draw_on_card((*stack)[first + *generator]);
        for (size_t position : written) {
            for_each_tensor((*stack)[first + position], [&](const at::Tensor &it) { operands.mark_written(it); });
        }
        go_on(op, keys, stack);
        for (size_t position = first; position < stack->size(); ++position) {
            for_each_tensor((*stack)[position], [&](const at::Tensor &it) { operands.mark_result(it); });
        }
    }
};

// The same for the commonest ops, without boxing their arguments: that takes Python's lock for each of its tensors.
template <class Op, class Signature = typename Op::schema> struct Unboxed;

template <class Op, class Result, class... Arguments> struct Unboxed<Op, Result(Arguments...)> {
    static Result call(DispatchKeySet keys, Arguments... arguments) {
        Operands operands;
        (operands.add(arguments), ...);
        if (operands.destination) follow_new_ops();
        Result result = Op::redispatch(next_keys(keys, arguments...), arguments...);
        if constexpr (std::is_reference_v<Result>) operands.mark_written(result);
        else if constexpr (std::is_same_v<Result, at::Tensor>) operands.mark_result(result);
        else std::apply([&](const auto &...each) { (operands.mark_result(each), ...); }, result);
        return result;
    }

    static DispatchKeySet next_keys(DispatchKeySet keys, const Arguments &...arguments) {
        const auto all = std::tie(arguments...);
        if constexpr (std::is_same_v<Op, at::_ops::empty_memory_format>) return selected<1>(all);
        else if constexpr (std::is_same_v<Op, at::_ops::empty_strided>) return selected<2>(all);
        else if constexpr (std::is_same_v<Op, at::_ops::_to_copy>) return selected<1>(all, get<0>(all).key_set());
        else return keys & BELOW;
    }

    // What the replaced kernel did with the dtype, layout and device, which start at `first`.
    template <size_t first> static DispatchKeySet selected(const auto &all, std::optional<DispatchKeySet> own = {}) {
        const DispatchKeySet keys(c10::computeDispatchKey(get<first>(all), get<first + 1>(all), get<first + 2>(all)));
        return own ? c10::impl::computeDispatchKeySet(keys | *own, BELOW) : keys;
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

enum Autocast { AsTorchSays, Off, BFloat16, Half };  // also in marks.py

thread_local Autocast host_autocast = AsTorchSays, card_autocast = AsTorchSays;

struct Autocasting : Interposed {
    void operator()(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) {
        const Operands operands(torch::jit::last(*stack, op.schema().arguments().size()));
        const bool is_on_card = operands.are_on_card || is_in_card_graph;
        const Autocast setting = is_on_card ? card_autocast : operands.are_all_marked ? host_autocast : AsTorchSays;
        if (setting == AsTorchSays) return replaced->callBoxed(op, keys, stack);
        if (setting == Off) {
            c10::impl::ExcludeDispatchKeyGuard without_autocast(DispatchKey::AutocastCPU);
            constexpr DispatchKeySet below(DispatchKeySet::FULL_AFTER, DispatchKey::AutocastCPU);
            return op.redispatchBoxed(keys & below, stack);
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

void install(const c10::OperatorName &name, DispatchKey key, c10::KernelFunction function) {
    struct : c10::WarningHandler {
        void process(const c10::Warning &) override {}
    } silence;  // torch warns that a kernel is replaced
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    new auto(c10::Dispatcher::singleton().registerImpl(name, key, std::move(function), {}, nullptr, "Gaudi mode"));
}

template <class Kernel> void interpose(const OperatorHandle &op, DispatchKey key, std::unique_ptr<Kernel> kernel) {
    if (op.hasKernelForDispatchKey(key)) kernel->replaced.emplace(op.getComputedKernelForDispatchKey(key));
    install(op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)));
}

template <class... Ops> void follow_unboxed() {
    using Function = c10::KernelFunction;
    (install({Ops::name, Ops::overload_name}, DispatchKey::BackendSelect,
             Function::makeFromUnboxedFunction(TORCH_FN(Unboxed<Ops>::call))),
     ...);
}

bool holds_tensors(const c10::Argument &argument) { return argument.type()->str().find("Tensor") != std::string::npos; }

// Views need no following, and every factory gets its memory from `empty` or `empty_strided`.
bool needs_following(const c10::FunctionSchema &schema, const Following &kernel) {
    const auto operands = std::count_if(schema.arguments().begin(), schema.arguments().end(), holds_tensors);
    if (!operands || schema.name() == "aten::_unsafe_view") return false;
    const auto is_new = [](const c10::Argument &result) { return holds_tensors(result) && !result.alias_info(); };
    const bool allocates = std::any_of(schema.returns().begin(), schema.returns().end(), is_new);
    return allocates || kernel.generator || (!kernel.written.empty() && operands > 1);
}

// An op that is defined in Python is made of other ops, and may be defined again with other arguments.
bool is_native(const OperatorHandle &op) {
    return op.debug().find(".py:") == std::string::npos && op.debug().find("/dev/null") == std::string::npos;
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
        if (!op || !is_native(*op)) continue;
        if (auto kernel = std::make_unique<Following>(op->schema()); needs_following(op->schema(), *kernel)) {
            interpose(*op, DispatchKey::BackendSelect, std::move(kernel));
        }
        if (op->hasKernelForDispatchKey(DispatchKey::AutocastCPU)) {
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
    using namespace at::_ops;
    follow_unboxed<empty_memory_format, empty_strided, empty_like, at::_ops::clone, copy_>();
    follow_unboxed<mm, addmm, bmm, sum_dim_IntList>();
    follow_unboxed<add_Tensor, sub_Tensor, mul_Tensor, div_Tensor, add__Tensor, mul__Tensor>();
    follow_unboxed<lerp__Scalar, addcmul_, addcdiv_, _to_copy, ones_like, select_backward>();
    follow_unboxed<relu, clamp_min, threshold_backward, native_layer_norm, native_layer_norm_backward>();
    follow_unboxed<_log_softmax, _log_softmax_backward_data, nll_loss_forward, nll_loss_backward>();
    const auto is_pinned = c10::Dispatcher::singleton().findSchemaOrThrow("aten::is_pinned", "");
    interpose(is_pinned, DispatchKey::BackendSelect, std::make_unique<Answering>());
}

// Python calls this one as a built-in function, since ctypes takes longer than a small op.
void *PyLong_FromLong(long);
void *tensor_mark(void *, PythonTensor *object) { return PyLong_FromLong(mark_of(storage_of(object->tensor))); }

void *tensor_address(PythonTensor *object) { return object->tensor.unsafeGetTensorImpl(); }
void set_tensor_mark(PythonTensor *object, Mark mark) { set_mark(storage_of(object->tensor), mark); }
int storage_mark(StorageImpl *storage) { return mark_of(storage); }
void set_storage_mark(StorageImpl *storage, Mark mark) { set_mark(storage, mark); }
void set_autocast(Autocast host, Autocast card) { host_autocast = host, card_autocast = card; }
void set_in_card_graph(bool is_in) { is_in_card_graph = is_in; }
}
