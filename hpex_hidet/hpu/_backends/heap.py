"""The host's memory: how much the process holds, and the most that it has been seen to hold."""

import contextlib
import ctypes
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from hpex_hidet._runtime import card

_PROBE_BYTES = 64 << 20  # freeing a block of up to 32 MiB would change glibc's threshold for mmap
_REST_PER_LOOK = 500

_peak = 0
next_look = 0.0
"""When, by `time.perf_counter`, a step should next call `look`."""


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _malloc_bytes() -> int:
    mallinfo2 = _libc().mallinfo2
    mallinfo2.restype = _Mallinfo
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _tensors_come_from_glibc() -> bool:
    if not hasattr(_libc(), "mallinfo2"):
        return False
    before = _malloc_bytes()
    probe = torch.UntypedStorage(_PROBE_BYTES)  # never touched, so it takes no memory
    return _malloc_bytes() - before > probe.nbytes() // 2


@functools.cache
def gauge() -> tuple[str, Callable[[], int]]:
    """What is measured, and how. An allocator such as tcmalloc hides tensors from glibc."""
    return ("host heap", _malloc_bytes) if _tensors_come_from_glibc() else ("host resident set", _resident_bytes)


def in_use() -> int:
    global _peak, next_look
    now = gauge()[1]()
    _peak, next_look = max(_peak, now), 0.0  # a program that asks will want the next step's figure too
    return now


def peak() -> int:
    in_use()
    return _peak


def reset_peak() -> None:
    global _peak
    _peak = 0
    in_use()


def look() -> None:
    """Updates the peak. glibc walks all its free lists to answer, so steps spend a fixed share of their time on it."""
    global next_look
    if card.is_gpu():
        next_look = math.inf
        return
    started = time.thread_time()
    in_use()
    next_look = time.perf_counter() + _REST_PER_LOOK * (time.thread_time() - started)


def trim() -> None:
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def limit() -> int:
    """The machine's memory, or the container's share of it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(file).read_text()))
    return min(limits)
