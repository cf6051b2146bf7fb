"""Padded batches, packed batches and windows in attention's kernels for sm_90a."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from _hpex_kernels.attention.hopper_schedule import HopperSweep, HopperTiles
from hpex_hidet._cases.case import DTYPES
from hpex_hidet._ops.attention.cases.forward import Shape
from hpex_hidet._ops.attention.cases.training import padded_sample, sample
from schedules import run_hopper_schedules
from test_attention_backward_schedules import with_spans

fp32, bf16, fp16 = DTYPES
pytestmark = pytest.mark.usefixtures("atomics")
BOTH = HopperTiles | HopperSweep


def check(case, kinds=BOTH, most=1, orders=(2,)):
    assert not run_hopper_schedules(case, lambda schedule: isinstance(schedule, kinds), orders, most)


def anything(make):
    spans = make.integers(2, 2, 400, 2, below=500) - 50
    spans[0, 0, :200] = torch.tensor([9, 9])  # a whole tile sees nothing
    spans[0, 1, :200] = torch.tensor([290, 299])  # a later tile sees earlier keys
    spans[1, 0, :3] = torch.tensor([[-(2**31), 2**31 - 1], [2**31 - 1, -(2**31)], [2**31 - 1, 2**31 - 1]])
    spans[1, :, 128:256] = torch.tensor([0, 5])  # these tiles lie between two that see the last keys
    return spans


def test_spans_may_hold_anything():
    check(with_spans(anything, Shape(2, 2, 1, 400, 300, 64)), orders=[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        sample(Shape(1, 2, 1, 530, 530, 64), bf16, causal=True, sliding_window=330),
        sample(Shape(1, 2, 2, 420, 420, 64), bf16, causal=True, cu_seqlens=[0, 1, 140, 140, 391, 420]),
        padded_sample(Shape(3, 1, 1, 330, 330, 64), bf16, "left"),
        padded_sample(Shape(3, 1, 1, 330, 330, 64), bf16, "right", causal=False),
    ],
    ids=lambda case: case.label,
)
def test_the_calls_of_training(case):
    check(case)


def poisoned(case, seen):
    """A weight of 0 would not hide the NaN in the keys and values that are not `seen`."""

    def function(q, k, v, spans):
        junk = torch.full((k.shape[2], 1), torch.nan, dtype=bf16)
        junk[seen] = 0
        return case.function(q, k + junk, v + junk, spans)

    return dataclasses.replace(case, function=function)


@pytest.mark.slow
@pytest.mark.parametrize("span", [(0, 70), (150, 151), (3, 270), (129, 400)], ids=str)
def test_no_key_outside_a_tiles_spans_reaches_its_output(span):
    case = with_spans(lambda make: torch.tensor(span), Shape(1, 2, 1, 70, 400, 64))
    check(dataclasses.replace(poisoned(case, slice(*span)), gradients=()), orders=range(2))


@pytest.mark.slow
def test_no_tile_of_keys_outside_the_spans_reaches_the_gradients():
    check(poisoned(with_spans(lambda make: torch.tensor([128, 256]), Shape(1, 2, 1, 70, 400, 64)), slice(128, 256)))


def test_a_tile_of_queries_in_a_gap_does_not_reach_the_keys():
    def make_spans(make):
        spans = torch.tensor([0, 100]).repeat(300, 1)
        spans[128:256] = 0
        return spans

    case = with_spans(make_spans, Shape(1, 1, 1, 300, 100, 64))
    junk = torch.zeros(300, 1, dtype=bf16).index_fill(0, torch.arange(128, 256), torch.nan)
    check(dataclasses.replace(case, function=lambda q, *rest: case.function(q + junk, *rest)))


@pytest.mark.slow
def test_no_query_sees_anything():
    check(with_spans(lambda make: torch.tensor([7, 3]), Shape(1, 3, 1, 400, 140, 64)), orders=range(2))


@pytest.mark.slow
def test_spans_may_be_strided():
    """They skip tokens, the heads share them, and a pair is not aligned."""
    case = with_spans(lambda make: make.integers(2, 1, 280, 3, below=200), Shape(2, 2, 1, 140, 200, 64))

    def arguments(make):
        *qkv, spans = case.arguments(make)
        return *qkv, spans[:, :, ::2, 1:].expand(-1, 2, -1, -1)

    check(dataclasses.replace(case, arguments=arguments))


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data())
def test_runs_of_queries_with_any_spans(data):
    queries, keys, heads = (data.draw(st.integers(1, most)) for most in (450, 450, 3))
    end = st.integers(-20, keys + 20)
    runs = data.draw(st.lists(st.tuples(st.integers(0, heads * queries), end, end, st.booleans()), max_size=6))
    spans = torch.zeros(heads * queries, 2, dtype=torch.long)
    for row, first, last, slides in sorted(runs):
        spans[row:] = torch.tensor([first, last]) + slides * torch.arange(len(spans) - row)[:, None]
    check(with_spans(lambda make: spans.view(heads, queries, 2), Shape(1, heads, 1, queries, keys, 64)))


@pytest.mark.slow
@pytest.mark.parametrize(("head", "kinds"), [(64, HopperTiles), (128, BOTH), (256, HopperTiles)], ids=str)
def test_every_schedule(head, kinds):
    case = with_spans(lambda make: anything(make)[0], Shape(1, 2, 1, 400, 300, head))
    check(case if kinds is BOTH else dataclasses.replace(case, gradients=()), kinds, most=None)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [(8, 8), (40, 56), (96, 24), (192, 128), (256, 256)], ids=str)
def test_any_width_of_whole_chunks(heads):
    check(padded_sample(Shape(2, 1, 1, 400, 400, *heads), fp16, "left"))
