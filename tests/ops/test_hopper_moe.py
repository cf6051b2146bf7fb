"""The grouped products for sm_90a: right in the emulator, and compiled with nothing spilled or serialised."""

import dataclasses
import math

import pytest
import torch

from _hpex_kernels.kernel import Target
from _hpex_kernels.moe.hopper_schedule import HopperSchedule
from _hpex_kernels.moe.problem import MOST_EXPERTS, Problem, Sizes
from _hpex_kernels.moe.schedule import MIXTURE, PEAKS
from helpers import assert_accurate, far_apart, recorded
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.moe.cases.samples import sample
from hpex_hidet._runtime import events, plans
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.functional import mixture_of_experts
from schedules import run_hopper_schedules

fp32, bf16, fp16 = DTYPES
HOPPER = Target("cuda", "sm_90a", SHARED_BYTES["sm_90a"])

# More tiles than the emulator has multiprocessors, every edge ragged, and enough depth to go round the pipe.
PERMUTED = sample(Sizes(120, 2, 3, 264, 136), bf16)
TRANSPOSED = sample(Sizes(300, 2, 2, 264, 200), fp16, "gelu", permuted=False, fused=True, first=3)
SMALL = sample(Sizes(40, 2, 4, 24, 16), bf16)


def is_hoppers(schedule):
    return isinstance(schedule, HopperSchedule)


@pytest.fixture
def on_hopper():
    """Each of the test's calls must be one program of Hopper's."""
    with plans.override(host=plans.emulator("sm_90a", 2)), recorded(events.Launched) as launches:
        yield
    assert {type(launch.build.schedule) for launch in launches} == {HopperSchedule}


def test_the_default_is_right_in_every_order():
    assert not conflicts_in_products(PERMUTED, most=1)


def conflicts_in_products(case, **options):
    conflicts = run_hopper_schedules(case, is_hoppers, **options)
    return {stage: count for stage, count in conflicts.items() if stage.startswith("project")}


@pytest.mark.slow
@pytest.mark.parametrize("case", [PERMUTED, TRANSPOSED], ids=["permuted", "transposed"])
def test_every_schedule(case):
    assert not conflicts_in_products(case)


@pytest.mark.slow
def test_the_most_experts():
    case = sample(Sizes(2100, 8, MOST_EXPERTS, 8, 8), bf16, "relu", fused=True)

    def arguments(make):
        x, ids, *rest = case.arguments(make)
        return x, ids * 511, *rest

    assert not conflicts_in_products(dataclasses.replace(case, arguments=arguments), most=1, orders=[1])


WILD_IDS = [-1, 4, -(2**63), 2**63 - 1, 2**32, 2**32 + 1]


@pytest.mark.parametrize(
    "counts",
    [(0, 0, 0, 0), (1, 0, 0, 128), (0, 129, 17, 0), (0, 0, 1030, 1)],
    ids=["no expert", "a whole tile", "one row more", "two bands"],
)
def test_any_share_of_the_tokens(counts, on_hopper):
    """Other pairs have ids outside the range, and NaN fills their weights and the experts with no tokens."""
    listed = [expert for expert, count in enumerate(counts) for _ in range(count)] + WILD_IDS * 11
    case = sample(Sizes(len(listed), 1, len(counts), 8, 8), bf16)

    def arguments(make):
        x, _, weights, *stacks = case.arguments(make)
        ids = torch.tensor(listed)[make.normal(len(listed), 1).argsort(0)]
        is_idle = torch.tensor(counts).view(-1, 1, 1) == 0
        weights = weights.masked_fill((ids < 0) | (ids >= len(counts)), math.nan)
        return x, ids, weights, *(stack.masked_fill(is_idle, math.nan) for stack in stacks)

    assert_accurate(dataclasses.replace(case, arguments=arguments), Inputs("cpu"))


def test_a_nan_stays_in_its_token(on_hopper):
    x, ids, *rest = SMALL.arguments(Inputs("cpu"))
    expected = mixture_of_experts(x, ids % 4, *rest)
    x[7, 5] = expected[7] = math.nan
    torch.testing.assert_close(mixture_of_experts(x, ids % 4, *rest), expected, rtol=0, atol=0, equal_nan=True)


def test_rows_that_lie_apart(on_hopper):
    x, ids, weights, *stacks = SMALL.arguments(Inputs("cpu"))
    expected = mixture_of_experts(x, ids, weights, *stacks)
    padded = [torch.cat([stack, stack * math.nan], -1)[..., : stack.shape[-1]] for stack in stacks]
    assert torch.equal(mixture_of_experts(x, ids, weights, *padded), expected)
    routed = ids[:4].repeat(1, 9), weights[:4].repeat(1, 9), *stacks
    assert torch.equal(mixture_of_experts(far_apart(x[:4]), *routed), mixture_of_experts(x[:4], *routed))


SERVED = Problem("bfloat16", "float32", "silu", permuted=True)


def test_they_are_opt_in_and_then_the_default():
    space, plain = (MIXTURE.space(SERVED, dataclasses.replace(HOPPER, arch=arch)) for arch in ("sm_90a", "sm_90"))
    assert is_hoppers(space[0])
    assert [schedule for schedule in space if not is_hoppers(schedule)] == plain


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [(MIXTURE, {"dtype": "float32"}), (MIXTURE, {"aligned": False}), (MIXTURE, {"few_rows": True}), (PEAKS, {})],
    ids=["float32", "misaligned", "few rows", "the measure"],
)
def test_other_problems_keep_their_schedules(kernel, changes):
    problem = SERVED._replace(**changes)
    assert kernel.space(problem, HOPPER) == kernel.space(problem, dataclasses.replace(HOPPER, arch="sm_90"))
