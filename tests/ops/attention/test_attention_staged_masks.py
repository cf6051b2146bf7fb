"""The CUDA forward kernel copies a dense mask to shared memory ahead of its use, wherever its rows start."""

import math

import pytest
import torch

from hpex_hidet import tuning
from hpex_hidet._cases.case import DTYPES, Sample
from hpex_hidet._ops.attention.cases.forward import plain
from hpex_hidet._runtime import plans
from hpex_hidet.functional import scaled_dot_product_attention
from schedules import assert_no_spills, run_every_schedule, run_schedule

fp32, bf16, fp16 = DTYPES
slow = pytest.mark.slow

HEADS, QUERIES = 2, 135
LAYOUTS = {  # the keys, then the mask's rows, the elements from row to row, and those before the first
    "aligned": (256, QUERIES, 256, 0),
    "ragged": (150, QUERIES, 160, 0),
    "odd rows": (261, QUERIES, 261, 0),
    "even skews": (126, QUERIES, 134, 6),
    "odd start": (128, QUERIES, 128, 15),
    "one row": (200, 1, 200, 0),
    "one skewed row": (129, 1, 129, 3),
    "one key": (1, QUERIES, 1, 1),
}


def masked(layout, dtype, head=64):
    keys, rows, stride, skew = LAYOUTS[layout]

    def arguments(make):
        """What lies between the mask's rows would show in the result."""
        q, k, v = (make.normal(1, HEADS, tokens, head, dtype=bf16) for tokens in (QUERIES, keys, keys))
        visible = make.booleans(HEADS, rows, keys)
        storage = torch.full([skew + HEADS * rows * stride], True if dtype is torch.bool else math.nan, dtype=dtype)
        mask = storage[skew:].view(HEADS, rows, stride)[..., :keys]
        mask.copy_(visible if dtype is torch.bool else make.normal(*mask.shape).masked_fill(~visible, -math.inf))
        return q, k, v, mask

    return Sample(f"{layout}, {dtype}", scaled_dot_product_attention, plain, arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bool, pytest.param(bf16, marks=slow), pytest.param(fp32, marks=slow)], ids=str)
def test_a_masks_rows_may_start_anywhere(dtype, layout):
    hosts = [plans.emulator("sm_90", order) for order in range(2)]
    assert_no_spills(run_schedule(masked(layout, dtype), lambda space: space[0], hosts), "sm_90")


@slow
@pytest.mark.parametrize(("dtype", "arch"), [(torch.bool, "sm_90"), (bf16, "sm_90"), (fp32, "sm_86")], ids=str)
def test_every_schedule_stages_a_skewed_mask(dtype, arch):
    builds = run_every_schedule(masked("odd rows", dtype, head=128), lambda turn: [plans.emulator(arch, turn)])
    assert_no_spills(builds, arch)


def copies_before_the_products(info):
    return info.stages[0].sass.partition("HMMA")[0].count("LDGSTS")


@pytest.mark.parametrize(
    ("head", "dtype", "arch"),
    [
        (64, torch.bool, "sm_90"),
        pytest.param(128, bf16, "sm_90", marks=slow),
        pytest.param(128, bf16, "sm_86", marks=slow),
    ],
    ids=str,
)
def test_a_mask_is_fetched_ahead_and_costs_neither_keys_nor_blocks(head, dtype, arch):
    q = torch.zeros(1, 2, 256, head, dtype=bf16)
    (bare,), (staged,) = (
        tuning.inspect(scaled_dot_product_attention, q, q, q, mask, arch=arch)
        for mask in (None, torch.zeros(256, 256, dtype=dtype))
    )
    assert "LDG" not in staged.stages[0].main_loop.opcodes
    assert copies_before_the_products(staged) > copies_before_the_products(bare)
    assert staged.schedule == bare.schedule and staged.stages[0].resident_blocks == bare.stages[0].resident_blocks
