"""Schedules for kernels that reduce along rows, shared by RMSNorm and softmax."""

from typing import NamedTuple

from _hpex_kernels.kernel import Target, ceil_div, next_power_of_two

_MAX_ROW_THREADS = 512  # leaves each thread 128 registers
_MIN_BLOCK_THREADS = 128


class CudaRows(NamedTuple):
    threads: int
    """Threads that share one row."""
    rows: int
    """Rows in one block."""
    held: bool
    """Whether a row stays in registers between passes. Otherwise each pass reads it again."""


class CpuRows(NamedTuple):
    ways: int
    """Independent accumulators, which hide the latency of a reduction."""

    @property
    def rows(self) -> int:
        return 1


RowSchedule = CudaRows | CpuRows


def row_space(target: Target, width: int, lanes: int, values: int, most_values: int) -> list[RowSchedule]:
    """On CUDA a thread takes `values` columns by default, `lanes` at a time, and has registers for `most_values`."""
    if target.is_cpu:
        return [CpuRows(ways=4), CpuRows(ways=2)]
    if lanes == 1:  # each column then needs an address and a predicate too
        values, most_values = values // 2, most_values // 2

    def taking(columns: int) -> CudaRows:
        # Fewer than eight threads to a row would leave part of each 128-byte line unread.
        wanted = max(ceil_div(width, min(columns, most_values)), min(ceil_div(width, lanes), 8))
        threads = min(next_power_of_two(wanted), _MAX_ROW_THREADS)
        return CudaRows(threads, max(_MIN_BLOCK_THREADS // threads, 1), held=width <= threads * most_values)

    return list(dict.fromkeys(taking(columns) for columns in (values, 2 * values, values // 2)))
