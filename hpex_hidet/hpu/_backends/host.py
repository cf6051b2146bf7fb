"""The host. Its work is done when a call returns, so a stream is always idle and an event is a reading of the clock."""

import functools
import itertools
import os
import platform
import re
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from hpex_hidet._runtime import sides
from hpex_hidet.hpu._backends import heap
from hpex_hidet.hpu._backends.facts import Allocations, Defragmentations, Hardware
from hpex_hidet.hpu._untraced import untraced


@dataclass(frozen=True)
class HostStream:
    stream_id: int
    priority: int = 0
    device: ClassVar[torch.device] = sides.CARD

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass


class HostEvent:
    _seconds = 0.0

    def record(self, stream: Any) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Any) -> float:
        return (end_event._seconds - self._seconds) * 1000


class _ThreadState(threading.local):
    stream = HostStream(0)


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return model[1].strip() if model else platform.machine()


@untraced
class Host:
    device = sides.CARD

    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._stream_ids = itertools.count(1)
        self._sync_debug_mode = 0
        self._clocks = time.process_time(), time.perf_counter()

    @property
    def generator(self) -> torch.Generator:
        return sides.generator

    @functools.cached_property
    def hardware(self) -> Hardware:
        cores = len(os.sched_getaffinity(0))
        return Hardware(_processor_name(), torch.backends.cpu.get_cpu_capability(), heap.limit(), cores)

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def synchronize(self) -> None:
        pass

    def supports_bfloat16(self) -> bool:
        return True

    def utilization(self) -> int:
        """The share of its cores that the process has kept busy since the last call."""
        (worked_then, then), self._clocks = self._clocks, (time.process_time(), time.perf_counter())
        worked, now = self._clocks
        return min(100, round(100 * (worked - worked_then) / ((now - then) * self.hardware.processors)))

    def sync_debug_mode(self) -> int:
        return self._sync_debug_mode

    def set_sync_debug_mode(self, mode: int) -> None:
        self._sync_debug_mode = mode

    def new_stream(self, priority: int) -> HostStream:
        return HostStream(next(self._stream_ids), priority)

    def adopt_stream(self, stream: torch.Stream) -> HostStream:
        return HostStream(stream.stream_id)

    def default_stream(self) -> HostStream:
        return _ThreadState.stream

    def current_stream(self) -> HostStream:
        return self._thread.stream

    def set_stream(self, stream: Any) -> None:
        self._thread.stream = stream

    def new_event(self, enable_timing: bool) -> HostEvent:
        return HostEvent()

    @property
    def memory_label(self) -> str:
        return heap.gauge()[0]

    def bytes_in_use(self) -> int:
        return heap.in_use()

    def peak_bytes(self) -> int:
        return heap.peak()

    def free_bytes(self) -> int:
        return max(0, self.hardware.total_memory - heap.in_use())

    def allocations(self) -> Allocations:
        """All zero: glibc keeps no counts, and torch's profiler would slow every op."""
        return Allocations()

    def defragmentations(self) -> Defragmentations:
        return Defragmentations()

    def reset_peak(self) -> None:
        heap.reset_peak()

    def reset_counts(self) -> None:
        pass

    def empty_cache(self) -> None:
        heap.trim()
