"""How evenly attention's kernels for sm_90a share their tiles among an H100's multiprocessors."""

import functools
import heapq
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.attention.schedule import BACKWARD, FORWARD
from _hpex_kernels.kernel import ceil_div
from hpex_hidet._runtime import compiler
from hpex_hidet._runtime.emulator import launcher
from hpex_hidet._runtime.lowering import client
from places import SUPPORT

PROCESSORS = 132
CAUSAL = Problem("bfloat16", 128, 128, None, True, True)
SPANS = CAUSAL._replace(causal=False, spans=True)
H100 = launcher.Emulator("sm_90a")


@functools.cache
def dealer(name, problem, schedule):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "FEW_PROCESSORS", PROCESSORS)
        patch.setenv("PYTHONPATH", str(SUPPORT), prepend=":")
        client._stop()  # the next worker finds the tests' folder
        program = client.lower(f"hopper_dealers:{name}", problem, schedule, H100.target)
        return H100.load(compiler.from_source("dealer", program, H100.target)[0])


def listed(table, count):
    """The rows, which must name each of `count` tiles once."""
    rows = table[1 : 1 + 6 * int(table[0])].view(-1, 6).long()
    assert len(rows) == len(rows[:, 1:5].unique(dim=0)) == count
    return rows


def forward_works(sizes, problem=CAUSAL, spans=None):
    tiles = FORWARD.space(problem, H100.target)[0]
    count = sizes.batch * sizes.kv_heads * sizes.group * ceil_div(sizes.queries, tiles.rows)
    dealer("forward", problem, tiles)((table := torch.zeros(1 + 6 * count), spans, None), sizes)
    rows = listed(table, count)
    ends = torch.tensor([sizes.batch, sizes.kv_heads * sizes.group, sizes.kv_heads, sizes.queries])
    assert rows.min() >= 0 and (rows[:, 1:5] < ends).all()
    return rows


def backward_works(sizes, problem=CAUSAL):
    sweep = BACKWARD.space(problem, H100.target)[0]
    splits = sweep.splits(sizes, PROCESSORS)
    table = torch.zeros(1 + 6 * (count := sweep.tiles.key_tiles(sizes) * splits))
    dealer("backward", problem, sweep)((*[None] * 12, table, None), (*sizes, *[0] * 33, splits))
    rows = listed(table, count)
    assert rows.min() >= 0 and (rows[:, 1:5] < torch.tensor([sizes.batch, sizes.kv_heads, sizes.keys, splits])).all()
    return rows


def busy(rows):
    """All the steps, as a share of what the multiprocessors could take while the busiest takes its own.
    The GPU starts the blocks in order, each where there is room first."""
    blocks, steps, loads = rows[:, 0], rows[:, -1], [0] * PROCESSORS
    for block_steps in blocks.bincount(steps).tolist():
        heapq.heapreplace(loads, loads[0] + block_steps)
    return steps.sum() / (PROCESSORS * max(loads))


def at_best(rows):
    """No tile is divided, and its steps come in units."""
    steps = rows[:, -1]
    unit = steps[steps > 0].min()
    return steps.sum() / (PROCESSORS * max(steps.max(), ceil_div(steps.sum(), PROCESSORS * unit) * unit))


@pytest.mark.parametrize("works", [forward_works, pytest.param(backward_works, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("heads", "tokens"), [(32, 1280), (32, 2432), (16, 3072), (40, 1408), (96, 640), (9, 8192)])
def test_causal_heads_keep_the_gpu_busy(works, heads, tokens):
    assert busy(works(Sizes(1, heads, 1, tokens, tokens))) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("works", [forward_works, backward_works])
def test_so_does_every_causal_call_whose_tiles_allow_it(works):
    """The order counts on triangles, and a backward pass that splits its few heads' queries no longer has them."""
    for heads, tiles in itertools.product((8, 12, 14, 20, 28, 32, 48, 64, 128), range(3, 35)):
        rows = works(Sizes(1, heads, 1, 128 * tiles, 128 * tiles))
        is_split = len(rows) > heads * tiles
        assert busy(rows) >= 0.9 or at_best(rows) < 0.9 or is_split, (heads, tiles)


@pytest.mark.slow
@given(st.builds(Sizes, *[st.integers(1, 5)] * 3, *[st.integers(1, 3000)] * 2), st.booleans())
def test_every_tile_is_dealt_once(sizes, is_square):
    sizes = sizes._replace(keys=sizes.queries) if is_square else sizes
    forward_works(sizes)
    forward_works(sizes, SPANS, torch.tensor([0, 1], dtype=torch.int32).repeat(sizes.batch, sizes.queries, 1))
    backward_works(sizes)


def causal_spans(first):
    return torch.stack([first, torch.arange(len(first)) + 1], -1).int()


@pytest.mark.slow
def test_only_the_tiles_in_a_window_are_steps():
    rows = forward_works(Sizes(1, 8, 4, 4096, 4096), SPANS, causal_spans(torch.arange(4096) - 511))
    assert torch.equal(rows[:, -1], (rows[:, 4] // 128 + 1).clamp(max=5))
    assert busy(rows) >= 0.9


@pytest.mark.slow
def test_shifts_even_out_a_packed_batch():
    starts = torch.tensor([0, 700, 2900, 3000, 4100, 7000, 7300])
    first = starts[torch.searchsorted(starts, torch.arange(8192), right=True) - 1]
    assert busy(forward_works(Sizes(1, 32, 1, 8192, 8192), SPANS, causal_spans(first))) >= 0.9
