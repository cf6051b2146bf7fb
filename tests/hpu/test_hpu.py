"""`hpu` on the real card: a GPU if there is one, or else the host."""

import threading
import time
import warnings

import pytest
import torch
from hypothesis import strategies as st

from helpers import property_test, run_python
from hpex_hidet import core, hpu
from hpex_hidet._runtime import card
from hpex_hidet.hpu._backends import heap
from hpex_hidet.kernels.RandomSeed import random_seed

on_the_host = pytest.mark.skipif(card.is_gpu(), reason="the card is a GPU")
on_a_gpu = pytest.mark.skipif(not card.is_gpu(), reason="needs a GPU")
MIB = 2**20


def on_card(*size):
    return torch.ones(*size, device=card.device())


def megabytes(count):
    return torch.ones(count * MIB, dtype=torch.uint8, device=card.device())


def test_a_process_sees_its_card_as_number_zero():
    hpu.init()
    assert hpu.is_available() and hpu.is_initialized() and hpu._initialized
    assert hpu.current_device() == 0 and hpu.device_count() >= 1


def test_the_name_is_gaudis_only_in_gaudi_mode(monkeypatch):
    real = hpu.get_device_name()
    assert real and "GAUDI" not in real
    monkeypatch.setattr(card, "poses_as_gaudi", True)
    properties = hpu.get_device_properties()
    assert hpu.get_device_name() == properties.name == "GAUDI3"
    assert real in properties and properties.total_memory == hpu.memory_stats()["Limit"]
    assert isinstance(hpu.get_device_capability(), str)


TAKE_A_DEVICE = [
    hpu.Stream,
    hpu.current_stream,
    hpu.default_stream,
    hpu.device,
    hpu.get_device_name,
    hpu.max_memory_allocated,
    hpu.mem_get_info,
    hpu.memory_stats,
    hpu.reset_peak_memory_stats,
    hpu.set_device,
    hpu.synchronize,
]


@pytest.mark.parametrize("function", TAKE_A_DEVICE)
def test_device_arguments(function):
    for device in (None, 0, "hpu", "hpu:0", torch.device("hpu"), on_card(1).device, str(on_card(1).device)):
        function(device)
    for device, error, message in [
        (99, AssertionError, "index from 0 to .*got 99"),
        ("hpu:99", AssertionError, "got 99"),
        ("meta", ValueError, "an hpu device.*got meta"),
        ("gaudi", ValueError, "got 'gaudi'"),
        (0.0, TypeError, "got float"),
        (True, TypeError, "got bool"),
    ]:
        with pytest.raises(error, match=message):
            function(device)


@on_the_host
def test_the_host_is_a_card_for_each_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setenv("LOCAL_RANK", "2")
    hpu.set_device(2)
    assert (hpu.device_count(), hpu.current_device()) == (3, 0)
    assert not hpu.can_device_access_peer(0, 1)


def test_device_contexts_ignore_what_is_not_on_the_card():
    assert hpu.device(-1).idx == hpu.device_of(torch.empty(1, device="meta")).idx == -1
    with hpu.device_of(on_card(1)), hpu.device(-1):
        assert hpu.device_of(on_card(1).untyped_storage()).idx == 0
    with pytest.raises(TypeError, match="obj must be a tensor"):
        hpu.device_of("hpu")


def test_sync_debug_mode():
    hpu.set_sync_debug_mode("warn")
    assert hpu.get_sync_debug_mode() == 1
    hpu.set_sync_debug_mode(0)
    with pytest.raises(ValueError, match=r"debug_mode.*got 'loud'"):
        hpu.set_sync_debug_mode("loud")
    assert hpu.get_sync_debug_mode() == 0


@on_the_host
def test_utilization_tells_work_from_sleep():
    hpu.utilization()
    began = time.process_time()
    while time.process_time() < began + 0.05:
        pass
    busy = hpu.utilization()
    time.sleep(0.05)
    assert 0 <= hpu.utilization() <= busy <= 100


def test_streams_compare_by_value():
    side = hpu.Stream(priority=-1)
    assert hpu.default_stream().id() == 0 != side.stream_id and side.priority == -1
    assert len({hpu.current_stream(), hpu.default_stream(), side}) == 2
    assert side.device == on_card(1).device and side != "a stream"


@property_test(path=st.lists(st.sampled_from([0, 1, None]), max_size=5))
def test_stream_contexts_nest_and_unwind_after_an_error(path):
    streams = [hpu.Stream(), hpu.Stream()]
    contexts = {0: hpu.stream(streams[0]), 1: hpu.stream(streams[1]), None: hpu.stream(None)}

    def descend(path, expected):
        try:
            assert hpu.current_stream() == expected
            if not path:
                raise KeyError
            with contexts[path[0]]:
                descend(path[1:], expected if path[0] is None else streams[path[0]])
        finally:
            assert hpu.current_stream() == expected

    with pytest.raises(KeyError):
        descend(path, hpu.default_stream())


def test_each_thread_has_its_own_current_stream():
    seen = []
    with hpu.stream(hpu.Stream()):
        thread = threading.Thread(target=lambda: seen.append(hpu.current_stream()))
        thread.start()
        thread.join()
    assert seen == [hpu.default_stream()]


def test_work_crosses_streams_in_order():
    side, x = hpu.Stream(), on_card(512, 512)
    side.wait_stream(hpu.current_stream())
    with hpu.stream(side):
        y = x @ x
        hpu.record_stream(x, side)
    hpu.current_stream().wait_event(side.record_event())
    assert (y + 1).mean().item() == 513
    side.synchronize()
    assert side.query()


def test_events_time_what_lies_between_them():
    start, end = hpu.Event(enable_timing=True), hpu.Event(enable_timing=True)
    assert start.query()
    began = time.perf_counter()
    start.record()
    start.synchronize()
    time.sleep(0.02)
    assert hpu.current_stream().record_event(end) is end
    assert 19 < start.elapsed_time(end) < (time.perf_counter() - began) * 1000 + 1


def test_bad_streams_and_events():
    timed, untimed, fresh = hpu.Event(True), hpu.Event(), hpu.Event(True)
    timed.record()
    untimed.record()
    for call, error, message in [
        (lambda: timed.elapsed_time(fresh), RuntimeError, "end_event was never recorded"),
        (lambda: fresh.elapsed_time(timed), RuntimeError, "this event was never recorded"),
        (lambda: timed.elapsed_time(untimed), RuntimeError, "enable_timing=True"),
        (lambda: timed.elapsed_time(3), TypeError, "end_event must be an hpu.Event, got int"),
        (lambda: timed.record("hpu"), TypeError, "stream must be an hpu.Stream, got str"),
        (lambda: hpu.stream(0), TypeError, "stream must be"),
        (lambda: hpu.Stream().wait_event(None), TypeError, "event must be"),
        (lambda: hpu.Stream(priority="high"), TypeError, "priority must be an int"),
    ]:
        with pytest.raises(error, match=message):
            call()


@on_a_gpu
def test_streams_and_events_are_cudas():
    side, done = hpu.Stream(), hpu.Event()
    with hpu.stream(side):
        assert torch.cuda.current_stream(card.device()).cuda_stream == side.hpu_stream
        torch.cuda._sleep(500_000_000)
        done.record()
    assert not side.query() and not done.query()
    core.mark_step()
    assert not done.query()
    core.mark_step(sync=True)
    assert side.query() and done.query()
    with hpu.stream(theirs := torch.cuda.Stream(card.device())):
        assert hpu.current_stream().hpu_stream == theirs.cuda_stream


def test_memory_follows_tensors():
    hpu.reset_peak_memory_stats()
    before = hpu.memory_allocated()
    tensor = megabytes(64)
    assert hpu.memory_allocated() - before == pytest.approx(64 * MIB, abs=4 * MIB)
    del tensor
    assert hpu.memory_allocated() - before < 4 * MIB
    assert hpu.max_memory_allocated() - before > 60 * MIB
    hpu.reset_peak_memory_stats()
    assert hpu.max_memory_allocated() == pytest.approx(hpu.memory_allocated(), abs=MIB)


def test_the_peak_includes_what_a_step_held():
    hpu.reset_accumulated_memory_stats()
    before = hpu.memory_allocated()
    tensor = megabytes(64)
    core.mark_step()
    del tensor
    hpu.empty_cache()
    assert hpu.memory_stats()["MaxInUse"] - before > 60 * MIB


def test_memory_under_another_allocator_is_the_resident_set(monkeypatch):
    monkeypatch.setattr(heap, "_malloc_bytes", lambda: 0)
    label, measure = heap.gauge.__wrapped__()
    before = measure()
    tensor = torch.ones(64 * MIB, dtype=torch.uint8)
    assert label == "host resident set" and measure() - before == pytest.approx(tensor.numel(), abs=8 * MIB)


def test_memory_reports():
    stats, summary = hpu.memory.memory_stats(), hpu.memory_summary()
    counts = ["NumAllocs", "NumFrees", "ActiveAllocs", "MaxAllocSize"]
    totals = ["TotalSystemAllocs", "TotalSystemFrees", "TotalActiveAllocs"]
    assert list(stats) == ["Limit", "InUse", "MaxInUse", *counts, *totals]
    assert all(type(value) is int and (f"{key}:" in summary) == (key not in totals) for key, value in stats.items())
    assert ("CUDA tensors" if card.is_gpu() else "host") in summary
    free, total = hpu.mem_get_info()
    assert 0 < free <= total == stats["Limit"] == hpu.memory_reserved() == hpu.max_memory_reserved()
    with pytest.warns(FutureWarning):
        assert hpu.memory_cached() == hpu.max_memory_cached() == total


@on_a_gpu
def test_allocations_are_counted_across_resets():
    hpu.reset_accumulated_memory_stats()
    before = hpu.memory_stats()
    kept = [megabytes(32), megabytes(1)]
    kept.pop()
    after = hpu.memory_stats()
    assert (after["NumAllocs"], after["NumFrees"], after["ActiveAllocs"]) == (2, 1, 1)
    assert after["MaxAllocSize"] >= 32 * MIB
    hpu.reset_accumulated_memory_stats()
    assert hpu.memory_stats()["TotalSystemAllocs"] == before["TotalSystemAllocs"] + 2


def draw():
    return torch.rand(5, device=card.device()).tolist()


@property_test(seed=st.integers(0, 2**64 - 1))
def test_a_seed_or_a_state_repeats_the_numbers(seed):
    assert hpu.manual_seed(seed) is hpu.random.default_generators[0]
    states, first = hpu.get_rng_state_all(), draw()
    assert hpu.initial_seed() == seed and draw() != first
    hpu.manual_seed_all(seed)
    assert draw() == first
    hpu.set_rng_state_all(states)
    assert draw() == first
    hpu.random.set_rng_state(torch.cat([states[0][:8], states[0]])[8:].to(card.device()))
    assert draw() == first
    assert hpu.seed() == hpu.initial_seed() != seed


def test_a_tensor_seeds_the_card():
    hpu.manual_seed(-7)
    expected = draw()
    random_seed(seed := torch.tensor([-7], dtype=torch.int32, device=card.device()))
    assert draw() == expected
    with pytest.raises(TypeError, match=r"x must have dtype torch.int32, got torch.int64"):
        random_seed(seed.long())
    with pytest.raises(ValueError, match="x must be on the card"):
        random_seed(seed.to("meta"))
    with pytest.raises(ValueError, match=r"x must have one element, got shape \[2\]"):
        random_seed(seed.repeat(2))


def test_bad_random_state_changes_nothing():
    state = hpu.get_rng_state()
    for call, error, message in [
        (lambda: hpu.get_rng_state("hpu:99"), RuntimeError, "got 99"),
        (lambda: hpu.set_rng_state(state[:3]), RuntimeError, f"has {len(state)} bytes, got 3"),
        (lambda: hpu.set_rng_state(state.float()), TypeError, "new_state must have dtype"),
        (lambda: hpu.set_rng_state_all([state, state]), RuntimeError, "one state.*got 2"),
        (lambda: hpu.manual_seed(2**64), ValueError, "seed must fit"),
        (lambda: hpu.manual_seed_all(None), TypeError, "seed must be an integer"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(hpu.get_rng_state(), state)


def test_autocast_helpers_read_and_steer_the_real_autocast():
    x, kind = on_card(2, 2), card.device().type
    default = torch.get_autocast_dtype(kind)
    assert not hpu.is_autocast_hpu_enabled() and hpu.get_autocast_hpu_dtype() is torch.bfloat16
    with torch.autocast(kind, torch.float16):
        assert hpu.is_autocast_hpu_enabled() and hpu.get_autocast_hpu_dtype() is torch.float16
    try:
        hpu.set_autocast_hpu_enabled(True)
        assert (x @ x).dtype is torch.bfloat16
        hpu.set_autocast_hpu_dtype(torch.float16)
        assert (x @ x).dtype is torch.float16
    finally:
        hpu.set_autocast_hpu_dtype(torch.bfloat16)
        hpu.set_autocast_hpu_enabled(False)
        torch.set_autocast_dtype(kind, default)
    assert (x @ x).dtype is torch.float32
    with pytest.raises(ValueError, match=r"got torch\.float32"):
        hpu.set_autocast_hpu_dtype(torch.float32)


def test_switches(monkeypatch):
    monkeypatch.setattr("hpex_hidet.hpu._switches._dynamic_shapes", None)
    assert not hpu.get_dynamic_shape_status()
    monkeypatch.setenv("PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES", "True")
    assert hpu.get_dynamic_shape_status()
    hpu.disable_dynamic_shape()
    assert not hpu.get_dynamic_shape_status()
    hpu.enable_dynamic_shape()
    assert hpu.get_dynamic_shape_status()


def test_set_deterministic_is_torchs_switch():
    with pytest.warns(FutureWarning):
        hpu.setDeterministic(True)
        seen = torch.are_deterministic_algorithms_enabled(), hpu.getDeterministic()
        hpu.setDeterministic(False)
        assert seen == (True, True) and not hpu.getDeterministic()


@pytest.mark.parametrize("name", [name for name in hpu.__all__ if name.endswith("Tensor")])
def test_typed_constructors_are_torchs_on_the_card(name):
    ours, theirs = getattr(hpu, name), getattr(torch, name)
    for data in ([[1, 0]], torch.tensor([[1.0, 0.0]])):
        torch.testing.assert_close(ours(data), theirs([[1, 0]]).to(card.device()))
    assert ours(2, 3).shape == (2, 3) and ours().shape == (0,)
    assert isinstance(ours(1), ours) and not isinstance(ours(1).to(torch.complex64), ours)


def test_compiled_code_keeps_its_graph_over_questions_and_steps():
    def forward(x):
        core.mark_step()
        return x.to(hpu.get_autocast_hpu_dtype()) if hpu.is_autocast_hpu_enabled() and hpu.is_available() else x + 1

    compiled = torch.compile(forward, backend="eager", fullgraph=True)
    assert compiled(on_card(1)).item() == 2
    with torch.autocast(card.device().type, torch.float16):
        assert compiled(on_card(1)).dtype is torch.float16


def test_compiled_code_really_switches_streams():
    side, event = hpu.Stream(), hpu.Event(enable_timing=True)

    def forward(x):
        side.wait_stream(hpu.current_stream())
        hpu.set_stream(side)
        y = x + 1
        side.record_event(event)
        hpu.synchronize(x.device)
        return y * 2

    with hpu.stream(hpu.default_stream()), warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo")
        assert torch.compile(forward, backend="eager")(on_card(1)).item() == 4
        assert hpu.current_stream() == side and event.elapsed_time(event) == 0


def test_it_changes_nothing_until_used_and_serves_as_a_device_module():
    run_python("""
        import sys, torch
        from hpex_hidet import core, hpu, utils
        from hpex_hidet._runtime import events

        assert hpu.is_available() and hpu.device_count() and utils.experimental._is_fp16_supported()
        hpu.manual_seed_all(1)
        core.mark_step()
        assert not hpu.is_initialized() and not torch.cuda.is_initialized() and not hasattr(torch, "hpu")
        assert "torch._dynamo" not in sys.modules and not events.listeners

        torch._register_device_module("hpu", hpu)
        state = hpu.get_rng_state()
        with torch.random.fork_rng(device_type="hpu"):
            hpu.seed()
        assert torch.equal(hpu.get_rng_state(), state)
        assert torch.serialization.validate_hpu_device("hpu:0") == 0
    """)
