"""Memory statistics, in bytes.

On a GPU they are those of torch's allocator. On the host they cover the process's whole heap, tensors and all else,
and the peak is the most that was seen at a query or a `mark_step`.
"""

import warnings

from hpex_hidet.hpu import _backends
from hpex_hidet.hpu._arguments import DeviceLike, device_index

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "memory_usage",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
]

_SIZE_UNITS = {"Limit": "GB", "InUse": "MB", "MaxInUse": "MB", "MaxAllocSize": "MB"}
_UNIT_BYTES = {"GB": 2**30, "MB": 2**20}


def _backend(device: DeviceLike) -> _backends.Backend:
    device_index(device)
    return _backends.current()


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Gaudi's ten figures. On the host, all but the first three are 0."""
    backend = _backend(device)
    allocations = backend.allocations()
    return {
        "Limit": backend.hardware.total_memory,
        "InUse": backend.bytes_in_use(),
        "MaxInUse": backend.peak_bytes(),
        "NumAllocs": allocations.made,
        "NumFrees": allocations.freed,
        "ActiveAllocs": allocations.made - allocations.freed,
        "MaxAllocSize": allocations.largest,
        "TotalSystemAllocs": allocations.ever_made,
        "TotalSystemFrees": allocations.ever_freed,
        "TotalActiveAllocs": allocations.ever_made - allocations.ever_freed,
    }


def memory_allocated(device: DeviceLike = None) -> int:
    return _backend(device).bytes_in_use()


def memory_usage(device: DeviceLike = None) -> int:
    """The same as `memory_allocated`."""
    return memory_allocated(device)


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _backend(device).peak_bytes()


def memory_reserved(device: DeviceLike = None) -> int:
    """All of the card's memory, which is what a process reserves on a Gaudi."""
    return _backend(device).hardware.total_memory


def max_memory_reserved(device: DeviceLike = None) -> int:
    return memory_reserved(device)


def memory_cached(device: DeviceLike = None) -> int:
    warnings.warn("memory_cached is the old name of memory_reserved", FutureWarning, stacklevel=2)
    return memory_reserved(device)


def max_memory_cached(device: DeviceLike = None) -> int:
    warnings.warn("max_memory_cached is the old name of max_memory_reserved", FutureWarning, stacklevel=2)
    return max_memory_reserved(device)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that are left for tensors, and the card's total."""
    backend = _backend(device)
    return backend.free_bytes(), backend.hardware.total_memory


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Lowers `MaxInUse` to `InUse`."""
    _backend(device).reset_peak()


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Starts the counts, `MaxAllocSize` and the peak afresh. The `Total` counts go on."""
    backend = _backend(device)
    backend.reset_counts()
    backend.reset_peak()


def empty_cache() -> None:
    """Gives memory that is held but unused back to the driver or the operating system."""
    _backends.current().empty_cache()


def _summary_line(key: str, value: int) -> str:
    unit = _SIZE_UNITS.get(key)
    return f"  {key + ':':<14}{value:>15}" + (f" ({value / _UNIT_BYTES[unit]:.2f} {unit})" if unit else "")


def memory_summary(device: DeviceLike = None) -> str:
    """`memory_stats` as text, under a title that says what was measured."""
    title = f"| HPU memory summary, device ID {device_index(device)} ({_backend(device).memory_label}) |"
    rule = f"|{'=' * (len(title) - 2)}|"
    lines = [_summary_line(key, value) for key, value in memory_stats(device).items() if not key.startswith("Total")]
    return "\n".join([rule, title, rule, *lines, ""])
