"""`kv_reorder_`, `kv_reorder` and `in_place_interleave_`."""

import itertools

import pytest
import torch
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from helpers import far_apart, property_test, recorded
from hpex_hidet import hpu as device
from hpex_hidet._cases.case import Inputs, labelled
from hpex_hidet._ops.kv_cache import cases as kv_cache
from hpex_hidet._runtime import events, plans
from hpex_hidet.gaudi import _operators
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

_operators.install()

hpu = torch.ops.hpu
bf16, fp8 = torch.bfloat16, torch.float8_e4m3fn
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(INTEGERS[tensor.itemsize])


def reordered(cache, start, end, beam_idx):
    """The definition, one beam at a time."""
    result = cache.clone()
    for b, i in itertools.product(range(len(cache)), range(4)):
        span = slice(max(int(start[b]), 0), max(int(end[b]), 0))
        result[b, i, :, span] = cache[b, int(beam_idx[b]) // 4 ** (3 - i) % 4, :, span]
    return result


def choices(make, batch, positions):
    start, end = make.integers(2, batch, below=positions + 1).int()
    return start, end, make.integers(batch, below=256).byte()


@st.composite
def layouts(draw, sizes):
    """Draws a storage's shape and a function that views it, with its axes in any order and gaps anywhere."""
    sizes = [draw(size) for size in sizes]
    order = draw(st.just(range(len(sizes))) | st.permutations(range(len(sizes))))
    cuts = [draw(st.sampled_from([(0, 1), (0, 1), (0, 1), (1, 1), (0, 2)])) for _ in sizes]
    stored = [cuts[axis][0] + sizes[axis] * cuts[axis][1] for axis in order]
    axes, slices = [list(order).index(axis) for axis in range(len(sizes))], [slice(a, None, b) for a, b in cuts]
    return stored, lambda storage: storage.permute(axes)[tuple(slices)]


BEAM = st.integers(1, 3), st.integers(1, 20), st.sampled_from([1, 3, 8, 40])


@property_test(layout=layouts([st.integers(1, 3), st.just(4), *BEAM]), seed=st.integers(0, 99))
def test_reorder_of_any_layout_changes_nothing_else(layout, seed, make):
    make, (stored, view) = Inputs(make.device, seed), layout
    storage = make.integers(*stored, below=2**15).short()
    cache, expected = view(storage), storage.clone()
    start, end, beam_idx = choices(make, len(cache), cache.shape[3])
    view(expected).copy_(reordered(cache, start, end, beam_idx))

    assert torch.equal(hpu.kv_reorder(self=cache, start=start, end=end, beam_idx=beam_idx), view(expected))
    assert hpu.kv_reorder_(self=cache, start=start, end=end, beam_idx=beam_idx) is cache
    assert torch.equal(storage, expected)


@property_test(layout=layouts([st.sampled_from([4, 8, 20, 68]), *BEAM]))
def test_interleave_of_any_layout_changes_nothing_else(layout, make):
    stored, view = layout
    storage = Inputs(make.device).integers(*stored, below=2**15).short()
    cache, expected = view(storage), storage.clone()
    view(expected).copy_(cache[: len(cache) // 4].repeat_interleave(4, 0))
    assert hpu.in_place_interleave_(self=cache) is cache
    assert torch.equal(storage, expected)


@pytest.mark.parametrize(
    "dtype", [torch.float32, bf16, torch.float16, fp8, torch.float8_e5m2, torch.int8, torch.int64], ids=str
)
def test_every_choice_of_beams_moves_any_bits(dtype, make):
    cache = make.integers(256, 4, 1, 3, 16 * dtype.itemsize, below=256).byte().view(dtype)  # NaNs too
    start = torch.ones(256, dtype=torch.int32, device=make.device)
    arguments = start, start + 2, torch.arange(256, device=make.device).byte()
    expected = reordered(bits(cache), *arguments)
    assert torch.equal(bits(hpu.kv_reorder(cache, *arguments)), expected)
    assert torch.equal(bits(hpu.kv_reorder_(cache, *arguments)), expected)
    assert torch.equal(bits(hpu.in_place_interleave_(cache[:, 0])), expected[:64, 0].repeat_interleave(4, 0))


WILD = st.lists(st.integers(-3, 12) | st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=2)


@pytest.mark.parametrize("order", [0, 1], ids=["guard page after", "guard page before"])
@property_test(start=WILD, end=WILD, is_wide=st.booleans())
def test_cuda_clamps_the_positions(order, start, end, is_wide):
    make = Inputs("cpu")
    cache, bounds = make.normal(2, 4, 3, 9, 8, dtype=bf16), torch.tensor([start, end])
    arguments = *(bounds if is_wide else bounds.int()), make.integers(2, below=256).byte()
    expected = reordered(cache, *arguments)
    with plans.override(host=plans.emulator("sm_90", order)):
        assert torch.equal(hpu.kv_reorder(cache, *arguments), expected)
        assert torch.equal(hpu.kv_reorder_(cache, *arguments), expected)


@property_test(start=WILD, end=WILD)
def test_the_cpu_refuses_positions_outside_the_cache(start, end):
    cache = Inputs("cpu").normal(2, 4, 3, 9, 8)
    arguments, before = (torch.tensor(start), torch.tensor(end), torch.tensor([0, 228]).byte()), cache.clone()
    wrong = [name for name, values in (("start", start), ("end", end)) if not 0 <= min(values) <= max(values) <= 9]
    if wrong:
        with pytest.raises(IndexError, match=f"{wrong[0]} must be from 0 to 9"):
            hpu.kv_reorder_(cache, *arguments)
        assert torch.equal(cache, before)
    else:
        assert torch.equal(hpu.kv_reorder_(cache, *arguments), reordered(before, *arguments))


def test_a_copy_may_come_from_an_expanded_cache_and_unlike_bounds(make):
    cache = make.normal(1, 4, 1, 9, 8, dtype=bf16).expand(3, 4, 2, 9, 8)
    start, end, beam_idx = choices(make, 6, 9)
    arguments = start[::2], end[:3].long(), beam_idx[:1].expand(3)
    assert torch.equal(hpu.kv_reorder(cache, *arguments), reordered(cache, *arguments))


def test_strides_beyond_32_bits(make):
    cache = make.normal(1, 4, 2, 3, 16, dtype=bf16)
    arguments = [torch.tensor([value], device=make.device).int() for value in (1, 3, 228)]
    arguments[2] = arguments[2].byte()
    for axis in (1, 3):
        assert torch.equal(hpu.kv_reorder_(far_apart(cache, axis), *arguments), reordered(cache, *arguments))
    assert torch.equal(hpu.in_place_interleave_(far_apart(cache[0], 0)), cache[0, :1].expand(4, -1, -1, -1))


@pytest.mark.parametrize("shape", [(0, 4, 2, 3, 8), (4, 4, 2, 0, 8), (4, 4, 2, 3, 0)], ids=str)
def test_an_empty_cache(shape, make):
    cache, arguments = make.normal(*shape), choices(make, shape[0], 0)
    assert hpu.kv_reorder(cache, *arguments).shape == hpu.kv_reorder_(cache, *arguments).shape == shape
    assert hpu.in_place_interleave_(cache[:, 0]).numel() == 0


def search_step(cache, start, end, beam_idx):
    hpu.in_place_interleave_(cache.view(-1, *cache.shape[2:])[:, :1])
    copy = hpu.kv_reorder(cache, start, end, beam_idx)
    hpu.kv_reorder_(cache, start, end, beam_idx)
    return copy.float() + cache.float()


def search_state(make, positions=9):
    return make.normal(3, 4, 2, positions, 8, dtype=bf16), *choices(make, 3, positions)


def test_nothing_is_allocated():
    cache, *arguments = search_state(Inputs("cpu"))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        hpu.kv_reorder_(cache.transpose(2, 4), *arguments)
        hpu.in_place_interleave_(cache[0])
    assert {event.cpu_memory_usage for event in trace.events()} == {0}


def test_autograd_sees_the_writes(make):
    cache, *arguments = search_state(make)
    for write in (lambda: hpu.kv_reorder_(cache, *arguments), lambda: hpu.in_place_interleave_(cache[0])):
        product = (cache * cache.new_ones((), requires_grad=True)).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_sees_the_writes(compiler, mode):
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    torch.compiler.reset()
    compiled = torch.compile(search_step, backend=compiler, fullgraph=True)
    for positions in (9, 11):  # the second is traced with a symbolic length
        with mode():
            cache, *arguments = search_state(make, positions)
            twin = cache.clone()
            assert torch.equal(compiled(cache, *arguments), search_step(twin, *arguments))
            assert torch.equal(cache, twin)


def test_a_graph_replays_with_other_choices():
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    state, graph = search_state(make), device.HPUGraph()
    search_step(*state)
    with device.graph(graph):
        result = search_step(*state)
    fresh = search_state(make)
    for tensor, values in zip(state, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert torch.equal(result, search_step(*fresh))
    assert torch.equal(state[0], fresh[0])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_float64_needs_no_fallback(is_compiled):
    cache, *arguments = search_state(Inputs("cpu"))
    wide, step = cache.double(), torch.compile(search_step, backend="aot_eager") if is_compiled else search_step
    assert torch.equal(step(wide, *arguments), search_step(cache, *arguments))
    assert torch.equal(wide, cache.double())


def test_a_cpu_without_kernels_falls_back(monkeypatch, recwarn):
    cache, *arguments = search_state(Inputs("cpu"))
    twin = cache.clone()
    expected = search_step(twin, *arguments)
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    monkeypatch.setattr(plans, "device_for", lambda place: "this CPU is too old")
    with recorded(events.FellBack) as fallbacks:
        assert torch.equal(search_step(cache, *arguments), expected)
    assert len(fallbacks) == 3
    assert torch.equal(cache, twin)


SCHEDULED = [
    labelled(kv_cache.SAMPLES, "kv_reorder_ [5, 4, 3, 150, 64] fp32"),
    labelled(kv_cache.SAMPLES, "kv_reorder [5, 4, 3, 150, 64] bf16"),
    labelled(kv_cache.SAMPLES, "in_place_interleave_ [24, 3, 70, 64] bf16"),
]


@pytest.mark.parametrize("sample", SCHEDULED, ids=lambda sample: sample.label)
def test_the_default_cuda_programs_move_16_bytes_and_fit_their_registers(sample):
    builds = run_schedule(sample, lambda space: space[0], [plans.emulator("sm_90", 3)])
    assert [build.problem.unit for build in builds] == [16]
    assert_no_spills(builds, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("sample", SCHEDULED, ids=lambda sample: sample.label)
def test_every_schedule(sample):
    run_every_schedule(sample)
    assert_no_spills(run_every_schedule(sample, emulated("sm_90")), "sm_80", "sm_90")
