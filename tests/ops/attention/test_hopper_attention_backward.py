"""Attention's backward pass for sm_90a: right in the emulator, and compiled with its products overlapped."""

import itertools

import pytest

from _hpex_kernels.attention.hopper_schedule import HopperSweep
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.attention.schedule import BACKWARD
from _hpex_kernels.kernel import Target
from helpers import quick_first
from hpex_hidet._cases.case import DTYPES, Sample
from hpex_hidet._ops.attention.cases.forward import Shape, plain
from hpex_hidet._ops.attention.cases.training import QKV, sample
from hpex_hidet._runtime import plans
from hpex_hidet.kernels import FusedSDPA
from schedules import run_hopper_schedules
from test_hopper_attention import HOPPER, scaled

fp32, bf16, fp16 = DTYPES
pytestmark = pytest.mark.usefixtures("atomics")

CAUSAL = sample(Shape(1, 2, 1, 200, 390, 128), bf16, causal=True)  # no query sees the last two tiles of keys
NARROW = sample(Shape(2, 2, 2, 300, 140, 64), fp16)  # more tiles than the emulator has multiprocessors


def check(case, **options):
    assert not run_hopper_schedules(case, lambda schedule: isinstance(schedule, HopperSweep), **options)


def space(head, value_head=None, causal=False, target=HOPPER, **features):
    return BACKWARD.space(Problem("bfloat16", head, value_head or head, None, causal, True, **features), target)


@pytest.mark.parametrize("case", quick_first([CAUSAL, NARROW]), ids=lambda case: case.label)
def test_the_default_is_right_in_every_order(case):
    check(case, most=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [sample(Shape(2, 2, 2, 270, 270, 128), fp16, causal=True), sample(Shape(1, 8, 2, 260, 270, 64), bf16)],
    ids=lambda case: case.label,
)
def test_every_schedule(case):
    check(case)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "causal"), [((8, 8), True), ((40, 56), True), ((96, 24), False)], ids=str)
def test_any_width_of_whole_chunks(heads, causal):
    check(sample(Shape(1, 3, 1, 260, 199, *heads), fp16, causal=causal), most=1, orders=[2])


def test_few_heads_of_keys_are_split_among_blocks():
    check(sample(Shape(1, 5, 1, 150, 140, 128), bf16, causal=True), most=1, orders=[1])
    assert space(128, causal=True)[0].splits(Sizes(1, 1, 5, 150, 140), plans.emulator("sm_90a").processors()) > 2


def views(make):
    """Queries that skip tokens, and keys that the batch shares."""
    q = make.normal(2, 2, 140, 64, dtype=fp16)[:, :, ::2]
    k = make.normal(1, 2, 130, 72, dtype=fp16)[..., 8:].expand(2, -1, -1, -1)
    return q, k, make.normal(2, 130, 2, 64, dtype=fp16).transpose(1, 2)


def all_logits_low(make):
    """A key past the last scores 0, and its weight would overflow. The offset is mostly in q, as one that the keys
    share cancels in dq, which no kernel with a 16-bit dS can follow."""
    q, k, v = (make.normal(1, 1, 20, 64, dtype=fp16) for _ in "qkv")
    q[..., 0], k[..., 0] = 1024, -1
    return q, k, v


@pytest.mark.parametrize(
    "arguments",
    [views, scaled(1, 0.0, 140), scaled(1, -0.2, 140), scaled(1e4, 3.0, 140), scaled(1, None, 1), all_logits_low],
    ids=["views", "no scale", "negative scale", "huge logits", "one key", "low logits"],
)
def test_awkward_calls(arguments):
    check(Sample("awkward", FusedSDPA.apply, plain, arguments, QKV), most=1, orders=[0])


def test_every_narrow_head_has_schedules_that_fit():
    for *heads, spans in itertools.product(range(8, 129, 8), range(8, 129, 8), (False, True)):
        sweep, problem = space(*heads, spans=spans)[0], Problem("bfloat16", *heads, None, False, True, spans=spans)
        assert isinstance(sweep, HopperSweep) and sweep.shared_bytes(problem) <= HOPPER.shared_bytes


def test_the_rest_is_left_to_mma_sync():
    plain_sm_90 = Target("cuda", "sm_90", HOPPER.shared_bytes)
    for tiles in [
        *space(128, target=plain_sm_90),
        *space(136),
        *space(64, deterministic=True),
        *space(64, dropout=True),
    ]:
        assert not isinstance(tiles, HopperSweep)
