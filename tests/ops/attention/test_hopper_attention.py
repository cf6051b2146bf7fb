"""Attention's forward pass for sm_90a: right in the emulator, and compiled with its products overlapped."""

import dataclasses
import itertools

import pytest

from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.schedule import FORWARD
from _hpex_kernels.kernel import Target
from helpers import quick_first
from hpex_hidet._cases.case import DTYPES
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.attention.cases.forward import Shape, plain, sample
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.kernels import FusedSDPA
from schedules import run_hopper_schedules

fp32, bf16, fp16 = DTYPES
HOPPER = Target("cuda", "sm_90a", SHARED_BYTES["sm_90a"])

# More tiles than the emulator has multiprocessors, and enough keys to go round the pipes.
CAUSAL = sample(Shape(1, 4, 2, 300, 420, 128), bf16, causal=True)
NARROW = sample(Shape(2, 2, 1, 200, 400, 64), fp16)


def check(case, **options):
    assert not run_hopper_schedules(case, lambda schedule: isinstance(schedule, HopperTiles), **options)


@pytest.mark.parametrize("case", quick_first([CAUSAL, NARROW]), ids=lambda case: case.label)
def test_the_default_is_right_in_every_order(case):
    check(case, most=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [CAUSAL, NARROW, sample(Shape(1, 3, 3, 140, 250, 256), bf16, causal=True)], ids=lambda case: case.label
)
def test_every_schedule(case):
    check(case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "causal"),
    [((8, 8), True), ((40, 56), True), ((96, 96), False), ((128, 128), False), ((192, 128), True), ((24, 200), False)],
    ids=str,
)
def test_any_width_of_whole_chunks(heads, causal):
    check(sample(Shape(1, 3, 1, 260, 199, *heads), fp16, causal=causal), most=1, orders=[2])


@pytest.mark.slow
@pytest.mark.parametrize("head", [64, 128, 256])
def test_its_statistics_serve_the_backward_pass(head):
    case = attention_training.sample(Shape(1, 2, 1, 200, 140, head), bf16, causal=True)
    run_hopper_schedules(case, lambda schedule: isinstance(schedule, HopperTiles), most=1, orders=[1])


def views(make):
    """Queries that skip tokens, keys that the batch shares, and values that all tokens share."""
    q = make.normal(2, 2, 140, 64, dtype=fp16)[:, :, ::2]
    k = make.normal(1, 2, 130, 72, dtype=fp16)[..., 8:].expand(2, -1, -1, -1)
    return q, k, make.normal(2, 2, 1, 64, dtype=fp16).expand(-1, -1, 130, -1)


def scaled(size, scale, keys):
    def arguments(make):
        q, k = (make.normal(1, 1, tokens, 64, dtype=fp16, scale=size) for tokens in (40, keys))
        return q, k, make.normal(1, 1, keys, 64, dtype=fp16), None, 0.0, False, scale

    return arguments


@pytest.mark.parametrize(
    "arguments",
    [views, scaled(1, 0.0, 300), scaled(1, -0.2, 300), scaled(1e4, 3.0, 300), scaled(1, None, 1)],
    ids=["views", "no scale", "negative scale", "huge logits", "one key"],
)
def test_awkward_calls(arguments):
    check(
        dataclasses.replace(NARROW, function=FusedSDPA.apply, reference=plain, arguments=arguments), most=1, orders=[0]
    )


def test_every_head_size_has_schedules_that_fit():
    for head, value_head, spans in itertools.product(range(8, 257, 8), range(8, 257, 8), (False, True)):
        problem = Problem("bfloat16", head, value_head, None, False, True, spans=spans)
        space = FORWARD.space(problem, HOPPER)
        assert isinstance(space[0], HopperTiles)
        assert max(tiles.forward_bytes(problem) for tiles in space) <= HOPPER.shared_bytes


def test_plain_sm_90_does_without_them():
    problem = Problem("bfloat16", 128, 128, None, False, True)
    assert not any(
        isinstance(tiles, HopperTiles) for tiles in FORWARD.space(problem, dataclasses.replace(HOPPER, arch="sm_90"))
    )
