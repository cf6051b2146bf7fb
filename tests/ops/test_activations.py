"""The activations and the gates."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, quick_first, recorded, views
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.activation import KINDS, activate, activate_halves, reference
from hpex_hidet._ops.activation.cases import ours, plain, sample
from hpex_hidet._runtime import events, plans
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

fp32, bf16, fp16 = DTYPES
F = torch.nn.functional


def both_passes(function, *arguments, grad=None):
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y) if grad is None else grad)


# Torch's own formulas cancel in the lower tail, even in float64.
SHARES = {
    "silu": torch.sigmoid,
    "gelu": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "quick_gelu": lambda x: torch.sigmoid(1.702 * x),
}


@pytest.mark.parametrize(
    ("dtype", "kind"), quick_first([(d, k) for d in DTYPES for k in ("gelu", "gelu_tanh", "silu", "quick_gelu")])
)
def test_the_tails_keep_their_relative_accuracy(dtype, kind, make):
    x, limits = torch.linspace(-100, 100, 40000, device=make.device).to(dtype), torch.finfo(dtype)
    y, dx = both_passes(ours(kind, "alone"), x)
    exact, exact_dx = both_passes(lambda x: x * SHARES[kind](x), x.double())
    share = SHARES[kind](x.double())
    # Rounding the exponent, which is about log(share), moves the result in proportion to it.
    relative = limits.eps if dtype is not fp32 else limits.eps * (4 - 2 * share.clamp_min(1e-40).log())
    floor = max(1e-35, limits.smallest_normal * limits.eps)
    assert ((y - exact).abs() <= relative * exact.abs() + floor).all()
    assert ((dx - exact_dx).abs() <= relative * (share + (exact_dx - share).abs()) + floor).all()


@pytest.mark.parametrize(
    ("kind", "form"), quick_first([("silu", "gate"), ("relu", "alone"), *((k, "halves") for k in KINDS)], 2)
)
def test_special_values_are_torchs(kind, form, make, monkeypatch):
    # Torch has no such op, and the two paths through `x * sigmoid` would make NaN of an infinite gradient.
    monkeypatch.setitem(reference.FUNCTIONS, "quick_gelu", lambda x: F.silu(1.702 * x) / 1.702)
    values = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -1.0, 2.0, 1e4], device=make.device)
    x, up, grad = (column.reshape(-1, 8).bfloat16() for column in torch.cartesian_prod(values, values, values).T)
    x = x.where(x != 1e4, 3)  # where float64 would still have a tail
    arguments = {"alone": [x], "gate": [x, up], "halves": [torch.cat([x, up], -1)]}[form]
    results = both_passes(ours(kind, form), *arguments, grad=grad)
    expected = both_passes(plain(kind, form), *(one.double() for one in arguments), grad=grad.double())
    torch.testing.assert_close(results, [one.bfloat16() for one in expected], equal_nan=True)


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), width=st.sampled_from([1, 5, 16, 43]))
def test_any_layout(view, width, make):
    make, case = Inputs(make.device), sample("silu", "gate", (), bf16)
    gate, up = view(make, width, bf16), view(make, width, bf16)
    assert_accurate(replace(case, arguments=lambda m: (gate, up.contiguous())), make)
    assert_accurate(replace(case, arguments=lambda m: (gate.contiguous(), up)), make, grad=view(make, width, bf16))


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), width=st.sampled_from([1, 8, 43]))
def test_halves_of_any_layout(view, width, make):
    make, case = Inputs(make.device), sample("gelu_tanh", "halves", (), fp16)
    assert_accurate(replace(case, arguments=lambda m: [view(m, 2 * width, fp16)]), make, grad=view(make, width, fp16))


def test_halves_that_are_far_apart(make):
    case = sample("gelu_tanh", "halves", (), fp16)
    assert_accurate(replace(case, arguments=lambda m: [m.normal(2, 24, dtype=fp16).T]), make)


def test_halves_are_read_in_place_and_nothing_new_is_saved():
    make = Inputs("cpu")
    both, saved = make.normal(2, 5, 96, dtype=fp16).requires_grad_(), []
    gate, up = make.normal(2, 5, 96, dtype=bf16).requires_grad_().chunk(2, -1)
    grad = make.normal(2, 5, 48, dtype=fp16)
    keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x)
    with keep, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        functional.swiglu(gate, up)
        torch.autograd.grad(activate_halves(both, "gelu_tanh"), both, grad)
    assert saved == [gate.data_ptr(), up.data_ptr(), both.data_ptr()]
    assert not {"aten::copy_", "aten::cat"} & {event.name for event in profile.events()}


def test_the_result_keeps_the_order_of_axes(make):
    x = make.normal(2, 4, 3, 8, dtype=bf16).contiguous(memory_format=torch.channels_last)
    assert functional.relu(x).stride() == x.stride()
    assert torch.equal(functional.relu(x), x.relu())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)], ids=str)
def test_scalars_and_empty_tensors(shape, make):
    assert_accurate(sample("silu", "gate", shape, bf16), make)
    assert_accurate(sample("gelu_tanh", "halves", (*shape, 0), fp16), make)


def test_strides_beyond_32_bits(make):
    gate, up = make.normal(3, 16, dtype=bf16), make.normal(3, 16, dtype=bf16)
    assert torch.equal(functional.swiglu(far_apart(gate), far_apart(up)), functional.swiglu(gate, up))


@pytest.mark.parametrize("name", quick_first(["relu", "silu"]))
def test_in_place(name):
    def changed(function, x):
        copy = x.clone()
        assert function(copy, inplace=True) is copy and copy._version > 0
        return copy

    x = Inputs("cpu").normal(3, 16, dtype=bf16)
    results = [both_passes(partial(changed, getattr(module, name)), x) for module in (functional, F)]
    torch.testing.assert_close(*results)


def test_dtypes_are_torchs_with_and_without_autocast():
    narrow, wide = torch.empty(8, dtype=bf16, device="meta"), torch.empty(8, device="meta")
    assert functional.swiglu(narrow, wide).dtype == functional.swiglu(wide, narrow).dtype == fp32
    with torch.autocast("cpu", bf16):
        assert functional.gelu(torch.ones(8)).dtype == F.gelu(torch.ones(8)).dtype


def test_a_repeated_call_reads_its_own_tensors(make):
    with recorded(events.Launched) as launches:
        for _ in range(3):
            gate, up = make.normal(4, 32, dtype=bf16).chunk(2, -1)
            torch.testing.assert_close(functional.swiglu(gate, up), (F.silu(gate.float()) * up).bfloat16())
    assert len(launches) == 3


def test_traces_as_one_graph_for_any_size():
    def layer(x):
        return activate_halves(functional.swiglu(*x.chunk(2, -1)).half(), "gelu_tanh")

    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((5, 64), (7, 96)):
        x = make.normal(*shape, dtype=bf16)
        assert all(map(torch.equal, both_passes(compiled, x), both_passes(layer, x)))


def test_a_second_derivative_raises():
    x = torch.ones(8, dtype=bf16, requires_grad=True)
    (grad,) = torch.autograd.grad(functional.swiglu(x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        grad.sum().backward()


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("kind", KINDS)
def test_float64_falls_back_with_true_gradients(kind, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    x = Inputs("cpu").normal(2, 4, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: activate_halves(activate(x, activate(x, None, kind), kind), kind), x)


def test_the_default_cuda_programs_fit_their_registers():
    case = sample("silu", "gate", (3, 200), bf16)
    assert_no_spills(run_schedule(case, lambda space: space[0], [plans.emulator("sm_90", 1)]), "sm_90")


@pytest.mark.slow
def test_every_schedule():
    case = sample("gelu", "halves", (3, 10000), bf16)
    run_every_schedule(case)
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_90")
