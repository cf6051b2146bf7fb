"""The CUDA programs for small weights, in the emulator."""

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, property_test, quick_first
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.quantized_linear.cases import sample
from hpex_hidet._runtime import plans
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules

fp32, bf16, fp16 = DTYPES


@pytest.fixture
def emulator():
    with plans.override(host=plans.emulator("sm_90")):
        yield


def label(case):
    return case.label


@pytest.mark.parametrize(
    "case",
    quick_first(
        [
            sample([3], 2344, 40, bf16, 4, has_bias=True),
            sample([70], 168, 136, fp16, 8, has_bias=True),
            sample([16], 1100, 52, fp32, 8),
            sample([9], 77, 21, fp16, 4),
            sample([9], 77, 21, fp32, 4, has_bias=True),
            sample([2, 35], 133, 45, bf16, 8),
            sample([37], 100, 44, fp32, 4),
        ]
    ),
    ids=label,
)
def test_two_schedules_are_right_and_fit_their_registers(case):
    assert_no_spills(run_two_schedules(case, emulated("sm_90")), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("case", [sample([11], 1224, 40, bf16, 8), sample([67], 168, 264, bf16, 4)], ids=label)
def test_every_schedule(case):
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_90")


@property_test(rows=st.integers(1, 16), depth=st.integers(0, 40), columns=st.integers(1, 10))
def test_any_sizes(emulator, rows, depth, columns):
    assert_accurate(sample([rows], 8 * depth, 8 * columns, bf16, 4, has_bias=True), Inputs("cpu"))


def test_what_lies_beyond_a_row_or_in_another_stays_out(emulator):
    make = Inputs("cpu")
    weight, bias = functional.quantize_weight(make.normal(24, 40), 4), make.normal(24, dtype=bf16)
    wider = make.normal(3, 64, dtype=bf16)
    expected = functional.quantized_linear(wider[:, :40].clone(), weight, bias)
    wider[:, 40:], wider[2] = torch.nan, torch.inf
    assert torch.equal(functional.quantized_linear(wider[:, :40], weight, bias)[:2], expected[:2])


def test_codes_and_scales_may_start_at_any_address(emulator):
    make = Inputs("cpu")
    weight, x = functional.quantize_weight(make.normal(24, 40), 4), make.normal(3, 40, dtype=bf16)
    moved = [torch.cat([part.new_zeros(1), part.flatten()])[1:].view_as(part) for part in weight[:2]]
    found = [functional.quantized_linear(x, one) for one in [weight, weight._make([*moved, 24, 40])] * 2]
    assert all(torch.equal(one, found[0]) for one in found)
