"""The CUDA side of `hpu` without a GPU: what it asks of `torch.cuda`, checked against the real signatures."""

import inspect
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hpex_hidet import core, hpu
from hpex_hidet._runtime import card
from hpex_hidet.hpu import _backends, metrics
from hpex_hidet.hpu._backends import heap

GPU = torch.device("cuda", 2)
FUNCTIONS = [
    *("can_device_access_peer", "current_stream", "default_stream", "device", "empty_cache", "get_device_properties"),
    *("get_sync_debug_mode", "init", "manual_seed_all", "mem_get_info", "memory_snapshot", "memory_stats"),
    *("reset_accumulated_memory_stats", "reset_peak_memory_stats", "set_stream", "set_sync_debug_mode"),
    *("synchronize", "utilization"),
]


def stand_in_class(real, describe):
    """These classes take their arguments in `__new__`, which `create_autospec` does not check."""

    def new(*arguments, **keywords):
        call = inspect.signature(real.__new__).bind(real, *arguments, **keywords)
        instance = mock.create_autospec(real, instance=True)
        instance.configure_mock(**describe(call.arguments))
        return instance

    return new


@pytest.fixture
def cuda(monkeypatch):
    """Four GPUs, of which the launcher gives this process the third. The script has broken `current_device`."""
    for name in FUNCTIONS:
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    ids = itertools.count()
    new_stream = stand_in_class(torch.cuda.Stream, lambda given: {**given, "stream_id": next(ids), "cuda_stream": 77})
    monkeypatch.setattr(torch.cuda, "Stream", new_stream)
    monkeypatch.setattr(torch.cuda, "Event", stand_in_class(torch.cuda.Event, dict))
    torch.cuda.default_stream.return_value = torch.cuda.current_stream.return_value = new_stream(GPU)
    torch.cuda.set_stream.side_effect = lambda stream: setattr(torch.cuda.current_stream, "return_value", stream)
    torch.cuda.memory_stats.return_value, torch.cuda.memory_snapshot.return_value = {}, []
    torch.cuda.get_device_properties.return_value = SimpleNamespace(
        name="NVIDIA H100", major=9, minor=0, total_memory=1000, multi_processor_count=132
    )
    monkeypatch.setattr(torch.cuda, "default_generators", tuple(torch.Generator() for _ in range(4)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    current = [0]
    monkeypatch.setattr(card, "_cuda_is_available", lambda: True)
    monkeypatch.setattr(card, "_cuda_device_count", lambda: 4)
    monkeypatch.setattr(card, "_cuda_current_device", lambda: current[-1])
    monkeypatch.setattr(card, "_cuda_set_device", current.append)
    monkeypatch.setattr(card, "is_open", False)
    monkeypatch.setattr(heap, "next_look", 0.0)
    with mock.patch.dict(os.environ, LOCAL_RANK="2"):
        card.device.cache_clear()
        _backends._backend.cache_clear()
        yield torch.cuda
    card.device.cache_clear()
    _backends._backend.cache_clear()


@pytest.mark.parametrize(
    ("variables", "index", "count"),
    [
        ({}, 2, 4),
        ({"LOCAL_RANK": "-1"}, 0, 4),
        ({"LOCAL_RANK": "", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, 1, 4),
        ({"HABANA_VISIBLE_MODULES": "1,0,3"}, 3, 3),
        ({"HABANA_VISIBLE_MODULES": "1,0,3", "HLS_MODULE_ID": "0"}, 0, 3),
    ],
)
def test_the_launcher_chooses_the_gpu(cuda, variables, index, count):
    os.environ.update(variables)
    assert hpu.device_count() == count and not hpu.is_initialized()
    hpu.set_device(hpu.current_device())
    hpu.synchronize()
    cuda.synchronize.assert_called_once_with(torch.device("cuda", index))


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"LOCAL_RANK": "4"}, RuntimeError, "card 4, but there are 4 GPUs"),
        ({"HLS_MODULE_ID": "first"}, ValueError, "HLS_MODULE_ID.*got 'first'"),
        ({"HABANA_VISIBLE_MODULES": "0,1"}, ValueError, "an entry for local rank 2"),
    ],
)
def test_a_launcher_that_names_no_gpu(cuda, variables, error, message):
    os.environ.update(variables)
    with pytest.raises(error, match=message):
        hpu.init()
    assert not hpu.is_initialized()


def test_set_device_chooses_the_gpu_once(cuda):
    os.environ.update(LOCAL_RANK="", HABANA_VISIBLE_MODULES="0,3,1")
    hpu.manual_seed_all(5)
    hpu.set_device(1)
    hpu.set_device("hpu:1")
    assert card.device() == torch.device("cuda", 3) and hpu.current_device() == 0
    with pytest.raises(RuntimeError, match="before any use of the card, which is cuda:3"):
        hpu.set_device(2)
    hpu.can_device_access_peer(1, 2)
    cuda.can_device_access_peer.assert_called_once_with(3, 1)
    cuda.manual_seed_all.assert_called_once_with(5)


def test_queries_are_about_the_card(cuda):
    assert hpu.get_device_name("cuda:2") == hpu.get_device_name("cuda") == "NVIDIA H100"
    assert hpu.get_device_capability() == "9.0" and hpu.is_bf16_supported()
    assert hpu.get_device_properties().multi_processor_count == 132
    assert hpu.utilization() is cuda.utilization.return_value
    hpu.set_sync_debug_mode("error")
    cuda.set_sync_debug_mode.assert_called_once_with(2)
    with hpu.device("hpu"):
        cuda.device.assert_called_once_with(GPU)
        cuda.device.return_value.__exit__.assert_not_called()
    cuda.device.return_value.__exit__.assert_called_once()
    cuda.get_device_properties.assert_called_with(GPU)
    for other in ("cpu", "cuda:1"):
        with pytest.raises(ValueError, match=f"cuda:2, which stands for it, got {other}"):
            hpu.get_device_name(other)


def test_streams_and_events_are_given_explicitly(cuda):
    default, side = hpu.default_stream(), hpu.Stream(priority=-1)
    assert (side.device, side.priority, side.hpu_stream) == (GPU, -1, 77)
    start, end = hpu.Event(enable_timing=True), hpu.Event(enable_timing=True)
    with hpu.stream(side):
        start.record()
    assert hpu.current_stream() == default
    default.wait_event(start)
    default.record_event(end)
    side.wait_stream(default)
    side.synchronize()

    cuda.current_stream.assert_called_with(GPU)
    start._native.record.assert_called_once_with(side._native)
    start._native.wait.assert_called_once_with(default._native)
    side._native.wait_stream.assert_called_once_with(default._native)
    side._native.synchronize.assert_called_once_with()
    assert side.query() is side._native.query.return_value and start._native.enable_timing
    assert start.elapsed_time(end) is start._native.elapsed_time.return_value
    assert [call[0] for call in end._native.method_calls] == ["record", "synchronize"]


def test_torchs_own_streams_are_taken_if_they_are_on_the_card(cuda):
    hpu.set_stream(torch.Stream(stream_id=3, device_index=2, device_type=1))
    assert cuda.current_stream().kwargs == {"stream_id": 3, "device_index": 2, "device_type": 1}
    with pytest.raises(ValueError, match="on the card, cuda:2, got one on cuda:1"):
        hpu.set_stream(torch.Stream(stream_id=3, device_index=1, device_type=1))


def test_memory_figures_are_the_allocators(cuda):
    assert set(hpu.memory_stats().values()) == {1000, 0}
    cuda.memory_stats.return_value = {
        "allocated_bytes.all.current": 100,
        "allocated_bytes.all.peak": 300,
        "reserved_bytes.all.current": 400,
        "allocation.all.allocated": 9,
        "allocation.all.freed": 7,
    }
    blocks = [{"size": 60, "state": "active_allocated"}, {"size": 300, "state": "inactive"}]
    elsewhere = {"device": 0, "blocks": [{"size": 900, "state": "active_allocated"}]}
    cuda.memory_snapshot.return_value = [{"device": 2, "blocks": blocks}, elsewhere]
    cuda.mem_get_info.return_value = 550, 1000
    assert list(hpu.memory_stats().values()) == [1000, 100, 300, 9, 7, 2, 60, 9, 7, 2]
    assert hpu.mem_get_info() == (850, 1000)

    hpu.reset_accumulated_memory_stats()
    cuda.reset_accumulated_memory_stats.assert_called_once_with(GPU)
    cuda.reset_peak_memory_stats.assert_called_once_with(GPU)
    cuda.memory_stats.return_value, cuda.memory_snapshot.return_value = {"allocation.all.allocated": 1}, []
    assert list(hpu.memory_stats().values())[3:] == [1, 0, 1, 0, 10, 7, 3]
    cuda.memory_stats.assert_called_with(GPU)


def test_the_allocators_retries_are_defragmentations(cuda):
    hpu.init()
    cuda.memory_stats.return_value = {"num_alloc_retries": 1}
    with metrics.metric_localcontext("memory_defragmentation") as metric:
        cuda.memory_stats.return_value = {"num_alloc_retries": 3, "num_ooms": 1}
        hpu.reset_accumulated_memory_stats()
        cuda.memory_stats.return_value = {"num_alloc_retries": 1}
    assert metric.stats()[:2] == [("TotalNumber", 3), ("TotalSuccessful", 2)]


def test_the_generator_is_the_cards_and_not_the_hosts(cuda):
    host = torch.get_rng_state()
    assert hpu.manual_seed(11) is cuda.default_generators[2]
    assert [generator.initial_seed() == 11 for generator in cuda.default_generators] == [False, False, True, False]
    assert torch.equal(torch.get_rng_state(), host)


def test_a_step_touches_the_gpu_only_when_asked_to_wait(cuda):
    core.mark_step()
    assert not hpu.is_initialized() and not any(getattr(cuda, name).called for name in FUNCTIONS)
    core.mark_step(sync=True)
    cuda.synchronize.assert_called_once_with(GPU)
