import math

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, recorded, views
from hpex_hidet import functional
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.rms_norm.cases import fused, plain, sample
from hpex_hidet._runtime import events
from hpex_hidet.normalization import FusedRMSNorm

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16


def test_a_worked_example(make):
    x, gamma = (torch.tensor(values, device=make.device) for values in ([[3.0, 4.0]], [2.0, -1.0]))
    assert FusedRMSNorm.apply(x, gamma, 3.5).tolist() == [[1.5, -1.0]]  # sqrt(12.5 + 3.5) = 4


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), problem=st.sampled_from([(64, bf16), (1025, fp32)]))
def test_any_layout(view, problem, make):
    width, dtype = problem
    case = Sample(
        "view", fused, plain, lambda m: (view(m, width, dtype), m.normal(2 * width, dtype=dtype)[::2]), (0, 1)
    )
    assert_accurate(case, Inputs(make.device))


def test_enough_rows_for_every_worker_to_loop(make):
    assert_accurate(sample((1031, 64), bf16), make)


@pytest.mark.parametrize(("dtype", "gamma", "result"), [(bf16, bf16, bf16), (bf16, fp32, fp32), (fp16, bf16, fp32)])
def test_unequal_dtypes_give_float32(dtype, gamma, result):
    x, weight = torch.empty(2, 8, dtype=dtype, device="meta"), torch.empty(8, dtype=gamma, device="meta")
    assert FusedRMSNorm.apply(x, weight, 1e-6).dtype == result
    assert functional.rms_norm(x, (8,), weight).dtype == dtype  # as in torch


def test_functional_takes_the_default_eps_of_torch(make):
    def arguments(m):
        return m.normal(4, 64, dtype=bf16, scale=3e-4), (64,), m.normal(64, dtype=bf16)

    torch.testing.assert_close(functional.rms_norm(*(values := arguments(make))), torch.rms_norm(*values))


def test_special_values_land_where_torch_puts_them(make):
    x = make.normal(5, 64, dtype=bf16)
    x[0, 3], x[1, 63], x[2], x[3, 0] = math.nan, math.inf, 0, -math.inf
    assert_accurate(Sample("special", fused, plain, lambda m: (x, m.normal(64, dtype=bf16))), make)


def test_a_nan_with_a_full_payload_stays_nan_in_bfloat16(make):
    weight = torch.full((64,), 0x7FFFFFFF, dtype=torch.int32, device=make.device).view(fp32)
    assert functional.rms_norm(make.normal(2, 64, dtype=bf16), (64,), weight).isnan().all()


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (3, 0)])
def test_empty_tensors(shape, make):
    x, gamma = make.normal(*shape).requires_grad_(), make.normal(shape[-1]).requires_grad_()
    fused(x, gamma).sum().backward()
    assert x.grad.shape == shape
    assert torch.equal(gamma.grad, torch.zeros_like(gamma))


def test_offsets_beyond_32_bits(make):
    x, grad, gamma = make.normal(3, 64, dtype=bf16), make.normal(3, 64, dtype=bf16), make.normal(64, dtype=bf16)

    def results(x, grad):
        y = fused(x.requires_grad_(), gamma)
        return y, *torch.autograd.grad(y, x, grad)

    assert all(map(torch.equal, results(far_apart(x), far_apart(grad)), results(x, grad)))


def test_too_many_rows_are_refused():
    x = torch.zeros(1, dtype=bf16).expand(2**30 + 1, 1)
    with pytest.raises(ValueError, match=r"data_in.*at most 2\*\*30 rows"):
        fused(x, torch.ones(1, dtype=bf16))


def test_one_program_serves_every_row_count(make):
    with recorded(events.Launched) as launches:
        for rows in (1, 2, 77):
            fused(make.normal(rows, 64, dtype=bf16), make.normal(64, dtype=bf16))
    assert len({launch.build for launch in launches}) == 1


@pytest.mark.parametrize("shape", [(32768, 128), (1, 2**20)])
def test_long_sums_keep_float32s_accuracy(shape):
    assert_accurate(sample(shape, fp32), Inputs("cpu"))
