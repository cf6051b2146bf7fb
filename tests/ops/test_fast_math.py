"""`exp_fast_math`, `sqrt_fast_math` and `rsqrt_fast_math`."""

import math

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, views
from hpex_hidet._cases.case import DTYPES, Inputs, Sample, labelled
from hpex_hidet._ops.fast_math import cases as fast_math
from hpex_hidet._ops.fast_math import forward_op
from hpex_hidet._runtime import plans
from hpex_hidet.gaudi import _operators
from modelled_cpus import Modelled
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

_operators.install()

fp32, bf16, fp16 = DTYPES
FUNCTIONS = "exp", "sqrt", "rsqrt"
FLOAT32_ERROR = 2e-6


def operator(function):
    return getattr(torch.ops.hpu, f"{function}_fast_math")


def every_value(dtype, device):
    """For float32, every pattern of the upper 16 bits, twice: with zeros below it, and with noise."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device)
    if dtype is not fp32:
        return patterns.short().view(dtype)
    return torch.cat([patterns << 16, patterns << 16 | Inputs(device).integers(2**16, below=2**16).int()]).view(fp32)


def assert_within_the_stated_bound(function, dtype, device):
    x, limits = every_value(dtype, device), torch.finfo(dtype)
    ours, exact = operator(function)(self=x).double(), getattr(torch, function)(x.double())
    rounded = exact.to(dtype).double()
    is_special = ~rounded.isfinite() | (exact == 0)
    assert torch.equal(ours.isnan(), rounded.isnan())
    assert torch.equal(*(values[is_special & ~rounded.isnan()].view(torch.int64) for values in (ours, rounded)))

    last_place = exact.clamp_min(limits.smallest_normal).log2().floor().exp2() * limits.eps
    allowed = torch.maximum(last_place, exact * FLOAT32_ERROR)
    assert ((ours - exact).abs() / allowed)[~is_special].max() < 1


@pytest.mark.parametrize("dtype", [bf16, fp32, pytest.param(fp16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_value_is_within_the_stated_bound(function, dtype, make):
    assert_within_the_stated_bound(function, dtype, make.device)


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_bound_holds_with_avx512(function):
    with plans.override(host=Modelled("avx512_bf16")):
        assert_within_the_stated_bound(function, bf16, "cpu")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_of_special_values_are_torchs(function, make):
    values = [0.0, -0.0, math.inf, -math.inf, math.nan, -1.0, 1.0, 4.0, 100.0]
    x = torch.tensor(values, dtype=bf16, device=make.device).repeat(3, 1).requires_grad_()
    grad = torch.tensor([[2.0], [0.0], [math.inf]], dtype=bf16, device=make.device).expand_as(x)
    ours, theirs = (torch.autograd.grad(f(x), x, grad) for f in (operator(function), getattr(torch, function)))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), width=st.sampled_from([1, 5, 16, 43]))
def test_any_layout(view, width, make):
    make = Inputs(make.device)
    x = view(make, width, bf16)
    sample = Sample("exp", operator("exp"), torch.exp, lambda make: (x,), gradients=(0,))
    assert_accurate(sample, make)
    assert_accurate(sample, make, grad=view(make, width, bf16))


def test_the_result_keeps_the_order_of_axes(make):
    x = make.normal(2, 3, 4, 5, dtype=bf16).permute(2, 0, 3, 1)
    assert operator("exp")(x).stride() == x.stride()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)], ids=str)
def test_scalars_and_empty_tensors(shape, make):
    assert_accurate(Sample("exp", operator("exp"), torch.exp, lambda m: (m.normal(*shape, dtype=bf16),), (0,)), make)


def test_strides_beyond_32_bits(make):
    x = make.normal(3, 16, dtype=bf16)
    assert torch.equal(operator("exp")(far_apart(x)), operator("exp")(x))


def test_a_wider_result_as_under_autocast_on_cuda(make):
    functions = lambda x: forward_op(x, "exp", fp32), lambda x: x.to(torch.promote_types(x.dtype, fp32)).exp()
    assert_accurate(Sample("exp", *functions, lambda make: (make.normal(3, 71, dtype=bf16),), (0,)), make)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_autocast_gives_torchs_dtype(function, make):
    x = make.normal(8, dtype=bf16)
    with torch.autocast(make.device.type, bf16):
        assert operator(function)(x).dtype == getattr(torch, function)(x).dtype


def test_a_second_derivative_raises(make):
    x = make.normal(8, dtype=bf16).requires_grad_()
    (grad,) = torch.autograd.grad(operator("exp")(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        grad.sum().backward()


def test_traces_as_one_graph_for_any_length():
    def chain(x):
        return torch.ops.hpu.rsqrt_fast_math(torch.ops.hpu.sqrt_fast_math(torch.ops.hpu.exp_fast_math(x)))

    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
    for length in (5, 7):  # the second is traced with a symbolic length
        x = make.normal(3, length, dtype=bf16).requires_grad_()
        traced, eager = compiled(x), chain(x)
        assert torch.equal(traced, eager)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (traced, eager)))


@pytest.mark.parametrize(
    "sample",
    [
        labelled(fast_math.SAMPLES, "exp [3, 7, 13] bf16"),
        labelled(fast_math.SAMPLES, "rsqrt [5, 8001] fp32"),
        labelled(fast_math.SAMPLES, "sqrt [9, 200] fp16"),
    ],
    ids=lambda sample: sample.label,
)
def test_the_default_cuda_programs_fit_their_registers(sample):
    assert_no_spills(run_schedule(sample, lambda space: space[0], [plans.emulator("sm_90", 1)]), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("function", ["exp", "sqrt"])
def test_every_schedule(function):
    sample = fast_math.sample(function, (3, 13001), bf16)
    run_every_schedule(sample)
    assert_no_spills(run_every_schedule(sample, emulated("sm_90")), "sm_80", "sm_90")
