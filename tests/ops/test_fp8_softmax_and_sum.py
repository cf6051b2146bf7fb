import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from helpers import assert_accurate, property_test
from hpex_hidet._cases.accuracy import outputs_start_as_nan
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops._core.comparison import compare_codes
from hpex_hidet._ops.fp8_cast import cases as fp8_cast
from hpex_hidet._ops.fp8_cast.reference import to_fp8
from hpex_hidet.gaudi import _operators
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules

_operators.install()

hpu = torch.ops.hpu
fp32, bf16, e4m3, e5m2 = torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize("heads", [None, 0.3, torch.tensor([0.3])], ids=["none", "number", "tensor"])
def test_softmax_without_scales_is_bfloat16_and_has_a_gradient(heads):
    def ours(x):
        return hpu.softmax_fp8(x, -1, None, None, heads)

    def plain(x):
        return (x.to(torch.promote_types(x.dtype, fp32)) * (1 if heads is None else 0.3)).softmax(-1).to(x.dtype)

    for gradients in (), (0,):
        sample = Sample("softmax", ours, plain, lambda make: [make.normal(3, 4, 50, dtype=bf16, scale=4)], gradients)
        assert_accurate(sample, Inputs("cpu"))


@pytest.mark.parametrize(
    "width", [208, pytest.param(37, marks=pytest.mark.slow), pytest.param(70_000, marks=pytest.mark.slow)]
)
def test_softmax_takes_its_scales_in_every_form(make, width):
    x, mask = make.normal(2, 3, width, scale=4).to(e4m3), make.normal(1, 3, width, dtype=bf16)
    mask[0, 1] = -math.inf
    expected = to_fp8((x.double() * 0.75 * 1.5 + mask).softmax(-1).nan_to_num() * 1000, e4m3)
    numbers = 0.75, 1000.0, 1.5
    tensors = [torch.tensor(number, dtype=bf16, device=make.device) for number in numbers]
    calls = {"default": tensors, "Scalar_scales": (*numbers[:2], tensors[2]), "Scalar": numbers}
    for overload, scales in calls.items():
        y = getattr(hpu.softmax_fp8, overload)(x, 2, *scales, fused_add=mask)
        assert compare_codes(overload, y, expected).passed
        assert (y.float() != expected.float()).float().mean() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("width", [16, 208, 4096, 70_000])
def test_every_schedule_of_a_softmax_with_fp8_at_both_ends(width):
    """With no mask, a thread has 16 values at a time."""
    masked = fp8_cast.softmax((5, width), e4m3)
    sample = dataclasses.replace(masked, arguments=lambda make: (*masked.arguments(make)[:3], None))
    run = run_every_schedule if width == 4096 else run_two_schedules
    assert_no_spills(run(sample, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
def test_every_schedule_of_a_softmax_with_a_float32_mask():
    """A thread has four values at a time, which are one word of FP8."""
    masked = fp8_cast.softmax((5, 208), e4m3)
    sample = dataclasses.replace(masked, arguments=lambda make: (*masked.arguments(make)[:3], make.normal(5, 208)))
    run_every_schedule(sample, emulated("sm_90"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [fp32, bf16, e4m3])
def test_schedules_of_a_sum_of_aligned_columns(dtype):
    assert_no_spills(run_two_schedules(fp8_cast.total((3, 150, 48), 1, dtype), emulated("sm_90")), "sm_80", "sm_90")


def test_softmax_reads_no_tensor_scale_on_the_host_beside_a_number():
    with FakeTensorMode():  # whose tensors have no values to read
        for scales in itertools.product([torch.empty(1), 2.0], repeat=3):
            assert hpu.softmax_fp8(torch.empty(2, 8, dtype=bf16), -1, *scales).dtype is e4m3


def exact_terms(make, *shape):
    """Small integers, whose sums do not depend on the order."""
    return (make.integers(*shape, below=15) - 7).to(e5m2)


@property_test(shape=st.lists(st.sampled_from([1, 2, 3, 16, 0]), max_size=4), keepdim=st.booleans(), data=st.data())
def test_sum_along_any_axes(make, shape, keepdim, data):
    x = exact_terms(make, *shape)
    x = x.permute(data.draw(st.permutations(range(len(shape)))))
    dim = data.draw(st.lists(st.integers(-len(shape), -1), unique=True)) if shape else None
    with outputs_start_as_nan():
        assert torch.equal(hpu.sum_fp8(x, dim, keepdim, fp32), x.float().sum(dim, keepdim))


@pytest.mark.parametrize("shape", [(2, 20_000, 1), (1, 8193, 1), (2, 4200, 3), (1, 130, 4112)])
def test_sum_of_a_long_axis(make, shape):
    x = exact_terms(make, *shape)
    assert torch.equal(hpu.sum_fp8(x, 1, out_dtype=fp32), x.float().sum(1))


def test_a_sum_is_rounded_once_and_saturates(make):
    x = torch.tensor([[57344.0] * 3, [1024, 1, -1024], [1, math.nan, 1], [8, 1, 2]], device=make.device).to(e5m2)
    y = hpu.sum_fp8(x, -1)
    assert y.dtype is e5m2
    assert y.float().nan_to_num(-1).tolist() == [57344, 1, -1, 12]


def test_a_sum_that_is_too_large_is_refused_at_once():
    with pytest.raises(ValueError, match=r"self may leave at most 2\*\*30 partial sums"):
        hpu.sum_fp8(torch.ones(1, 1).to(e4m3).expand(2**25, 2**25))
