"""A repeated call skips its checks and torch's dispatcher. Nothing but the clock may be able to tell."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import recorded
from hpex_hidet import functional, hpu
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops._core.catalog import definitions
from hpex_hidet._ops.sparse.cases.samples import plain_permute
from hpex_hidet._runtime import events, plans
from hpex_hidet.kernels import fbgemm, fp8_fused_sdpa


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


PICKS, LENGTHS, OFFSETS, INDICES = integers(1, 0), integers(2, 3), integers(0, 2, 5), torch.tensor([1, 0, 3, 2, 1])
GAMMA, FRAMES, LABELS = torch.linspace(1, 2, 64), torch.tensor([1]), torch.tensor([1])
KEYS, VALUES = Inputs("cpu", 1).normal(2, 1, 1, 5, 16)


def look_up(weights, indices=INDICES, offsets=OFFSETS, starts=(0,)):
    return fbgemm.split_embedding_codegen_lookup_function(weights, starts, [0, 16], 16, indices, offsets.long(), 0)


# By the op's name: a function of 64 floats.
CALLS = {
    "rms_norm": lambda x: functional.rms_norm(x, (64,), GAMMA),
    "permute_segments": lambda x: fbgemm.permute_1D_sparse_data(PICKS, LENGTHS, INDICES, x[:5], 5)[2],
    "embedding": lambda x: look_up(x),
    "attention": lambda x: functional.scaled_dot_product_attention(x.view(1, 1, 4, 16), KEYS, VALUES),
    "ctc_loss": lambda x: functional.ctc_loss(x.view(1, 1, 64), LABELS[None], FRAMES, LABELS),
}


@pytest.fixture(params=CALLS)
def name(request):
    return request.param


@pytest.fixture
def x():
    return Inputs("cpu").normal(64)


@pytest.fixture
def call(name, x):
    """It has been made often enough to have all its shortcuts."""
    plans.forget()
    for _ in range(3):
        CALLS[name](x)
    return CALLS[name]


def test_a_repeated_call_skips_the_dispatcher_and_gives_the_same(name, x, monkeypatch):
    plans.forget()
    first = CALLS[name](x)
    monkeypatch.delattr(definitions[name], "registered")
    for mode in 3 * [contextlib.nullcontext, torch.no_grad]:
        with mode():
            assert torch.equal(CALLS[name](x.clone()), first)


class SeenByDispatch(TorchDispatchMode):
    seen = ""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += str(op)
        return op(*args, **kwargs or {})


class SeenByFunction(TorchFunctionMode):
    seen, __torch_function__ = "", SeenByDispatch.__torch_dispatch__


@pytest.mark.parametrize("mode", [SeenByDispatch, SeenByFunction])
def test_a_mode_sees_every_call(name, call, x, mode):
    with mode() as watcher:
        for _ in range(3):
            call(x)
    assert watcher.seen.count(f"hpex_hidet.{name}.") == 3


def test_the_profiler_sees_every_call(name, call, x):
    with torch.profiler.profile() as profile:
        for _ in range(3):
            call(x)
    assert [event.name for event in profile.events()].count(f"hpex_hidet::{name}") == 3


def test_the_tuner_and_listeners_see_every_call(call, x):
    sites = []
    with recorded(events.Launched) as launches:
        call(x)
    with plans.record(lambda site, origin: sites.append(site)):
        for _ in range(3):
            call(x)
    assert len(sites) == 3 * len(launches) > 0


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _replayed(call, x):
    graphed = hpu.wrap_in_hpu_graph_func(call)
    graphed(x)
    return graphed


TRACERS = {
    "compile": lambda call, x: torch.compile(call, backend="aot_eager", fullgraph=True),
    "export": lambda call, x: torch.export.export(Module(call), (x,)).module(),
    "make_fx": lambda call, x: make_fx(call)(x),
    "jit.trace": lambda call, x: torch.jit.trace(call, x, check_trace=False),
    "functionalize": lambda call, x: torch.func.functionalize(call),
    "vmap": lambda call, x: lambda x: torch.vmap(call)(x[None])[0],
    "HPU graph": _replayed,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_op_and_not_its_result(call, x, tracer):
    torch.compiler.reset()
    other = x.flip(0)
    assert torch.equal(TRACERS[tracer](call, x)(other), call(other))


def test_fake_and_meta_tensors_launch_nothing(call, x):
    shape = call(x).shape
    with recorded(events.Launched) as launches:
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert isinstance(fake := call(x), FakeTensor) and fake.shape == shape
        assert functional.rms_norm(x.to("meta"), (64,), GAMMA.to("meta")).is_meta
    assert not launches


@pytest.mark.parametrize("name", ["rms_norm", "ctc_loss"])
def test_subclasses_get_their_turn(call, x):
    class Marked(torch.Tensor):
        pass

    assert type(call(x.as_subclass(Marked))) is Marked
    pair = call(TwoTensor(x, -x))
    assert torch.equal(pair.a, call(x)) and torch.equal(pair.b, call(-x))


def test_lazily_negated_and_zero_tensors_have_their_values(call, x):
    for _ in range(3):
        assert torch.equal(call(torch._neg_view(x)), call(-x))
        assert torch.equal(call(torch._efficientzerotensor(64)), call(torch.zeros(64)))


def test_gradients_flow_whenever_they_can(call, x):
    leaf = x.clone().requires_grad_()
    for _ in range(3):
        with torch.no_grad():
            assert not call(leaf).requires_grad
        assert torch.autograd.grad(call(leaf).sum(), leaf)[0].any()
        assert not call(x).requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        call(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("name", ["attention", "ctc_loss"])
def test_a_repeated_training_step_skips_the_dispatcher_and_gives_the_same(name, x, backend, monkeypatch):
    def step():
        y = CALLS[name](leaf := x.clone().requires_grad_())
        return y, *torch.autograd.grad(y, leaf, y.detach())

    first = step()
    for definition in definitions.values():
        monkeypatch.delattr(definition, "registered", raising=False)
    for _ in range(3):
        assert all(map(torch.equal, step(), first))


@pytest.mark.parametrize("name", ["rms_norm", "attention"])
def test_a_call_with_a_gradient_is_still_watched(name, call, x):
    leaf = x.clone().requires_grad_()
    for _ in range(3):
        call(leaf)
    with SeenByFunction() as watcher:
        assert call(leaf).requires_grad
    assert f"hpex_hidet.{name}." in watcher.seen
    for _ in range(3):
        with torch._C._AutoDispatchBelowAutograd():
            assert not call(leaf).requires_grad


@pytest.mark.slow
def test_outputs_that_start_as_zeros_do_so_every_time(make):
    def step():
        y = functional.scaled_dot_product_attention(q, k, v, bias, is_causal=True)
        return *torch.autograd.grad(y, bias, y.detach()), *fp8_fused_sdpa(q, k, v, is_amax_s=True)[:2]

    (q, k, v), bias = make.normal(3, 1, 1, 140, 16), make.normal(1, 1, 140, 140).requires_grad_()
    try:
        torch.use_deterministic_algorithms(True)  # new tensors hold NaN
        first = step()
        assert all(all(map(torch.equal, step(), first)) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)


def test_only_inference_mode_gives_inference_tensors(call, x):
    for _ in range(3):
        with torch.inference_mode():
            assert call(x).is_inference()
        assert not call(x).is_inference()


def test_deterministic_mode_and_the_threads_get_plans_of_their_own(name, call, x, monkeypatch):
    definition, runs = definitions[name], []
    monkeypatch.setattr(definition, "run", lambda *arguments, run=definition.run: runs.append(0) or run(*arguments))
    try:
        torch.use_deterministic_algorithms(True)
        call(x)
        torch.set_num_threads(1)
        call(x)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(2)
    call(x)
    assert len(runs) == 2


def test_one_tensor_may_be_two_arguments(x):
    for weight in 3 * [GAMMA, x]:
        torch.testing.assert_close(functional.rms_norm(x, (64,), weight, 1e-6), torch.rms_norm(x, (64,), weight, 1e-6))


def jagged(count):
    return PICKS, integers(count // 3, count - count // 3), torch.arange(count), torch.arange(count) / 2


def test_the_number_of_indices_may_change_with_each_call(backend, x):
    for count in (5, 5, 5, 0, 70, 3):
        permute, lengths, indices, _ = jagged(count)
        expected = plain_permute(*jagged(count))
        for size in (None, count):
            assert all(map(torch.equal, fbgemm.permute_1D_sparse_data(*jagged(count), size), expected))
        starts, offsets = integers(0, lengths[0], count), integers(0, lengths[1], count)
        assert torch.equal(fbgemm.expand_into_jagged_permute(permute, starts, offsets, count).long(), expected[1])
        sums = torch.nn.functional.embedding_bag(indices % 4, x.view(4, 16), starts[:2].long(), mode="sum")
        torch.testing.assert_close(look_up(x, indices % 4, starts), sums)


@pytest.mark.parametrize("stride", [0, 2])
@pytest.mark.parametrize("first", [0, 1])
def test_a_tiny_batch_does_not_pass_for_dense(first, stride, backend, x):
    """Torch calls a vector of one element or none contiguous, whatever its stride."""
    plans.forget()
    for count in (first, first, first, 9, 9):
        indices, weights = ((values % 4).as_strided([count], [stride]) for values in (torch.arange(64), x))
        lengths, dense = integers(count // 3, count - count // 3), (indices.contiguous(), weights.contiguous())
        expected = plain_permute(PICKS, lengths, *dense)
        assert all(map(torch.equal, fbgemm.permute_1D_sparse_data(PICKS, lengths, indices, weights), expected))
        starts = integers(0, lengths[0], count)
        sums = torch.nn.functional.embedding_bag(dense[0], x.view(4, 16), starts[:2].long(), mode="sum")
        torch.testing.assert_close(look_up(x, indices, starts), sums)


def test_a_repeated_call_still_refuses_bad_input(x):
    def weighted(indices, weights):
        layout = None, [0], [0, 16], 16, None, None, None
        return fbgemm.split_embedding_codegen_lookup_sgd_function_hpu(
            x, *layout, indices, OFFSETS.long(), 0, weights, None, False, 0.0, False
        )

    def permuted(indices, weights):
        return fbgemm.permute_1D_sparse_data(PICKS, LENGTHS, indices, weights)

    for function in (weighted, permuted):
        for _ in range(3):
            function(INDICES, x[:5])
        with pytest.raises(ValueError, match=r"weights must have shape \[5\], got \[4\]"):
            function(INDICES, x[:4])
        with pytest.raises(ValueError, match=r"weights must have shape \[5\], got \[5, 1\]|one axis"):
            function(INDICES, x[:5, None])
        with pytest.raises(ValueError, match=r"offsets must be from 0 to 4|lengths must sum"):
            function(INDICES[:4], x[:4])
    with pytest.raises(IndexError, match="indices must be rows"):
        weighted(INDICES + 1, x[:5])
    for _ in range(3):
        torch.ops.hpex_hidet.expand_permute(PICKS, OFFSETS, integers(0, 3, 5), 5)
    with pytest.raises(ValueError, match=r"from 0 to 2\*\*30"):
        torch.ops.hpex_hidet.expand_permute(PICKS, OFFSETS, integers(0, 3, 5), 2**31)


def test_tables_of_the_same_shapes_may_lie_elsewhere(x):
    for start in (0, 0, 0, 16, 0):
        expected = torch.nn.functional.embedding_bag(
            INDICES % 3, x[start:].view(-1, 16), OFFSETS[:2].long(), mode="sum"
        )
        torch.testing.assert_close(look_up(x, INDICES % 3, starts=torch.tensor([start])), expected)


def test_threads_do_not_share_scratch():
    def is_right(count):
        arguments = jagged(count)
        expected = plain_permute(*arguments)[1]
        return all(torch.equal(fbgemm.permute_1D_sparse_data(*arguments)[1], expected) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, (300, 600, 900, 1200)))
