"""Schedules for kernels that reduce along rows, shared by RMSNorm and softmax."""

from typing import NamedTuple

from _hpex_kernels.kernel import ceil_div, next_power_of_two

_MAX_ROW_THREADS = 512  # leaves each thread 128 registers
_BLOCK_THREADS = 128
_MIN_REREAD_WIDTH = 2048  # a narrower row takes so few registers that reading it twice cannot pay


class CudaRows(NamedTuple):
    threads: int
    """Threads that share one row."""
    rows: int
    """Rows in one block."""
    held: bool
    """Whether a row stays in registers between passes. Otherwise each pass reads it again."""
    lanes: int
    """Values that a thread moves in one access."""
    unroll: int = 4
    """For a row that is not held: the accesses to each tensor that a thread has in flight."""
    resident: int = 4
    """Where the host chooses the grid: the blocks that each multiprocessor gets, if so many fit on it."""


class CpuRows(NamedTuple):
    ways: int
    """Independent accumulators, which hide the latency of a reduction."""
    reads_ahead: bool = True
    """Whether the next row is prefetched while this one, which is in the cache by then, is finished."""
    prefetches_output: bool = False
    """Whether the output's lines are fetched during the pass before the one that writes them."""
    streams_from: int | None = None
    """The size in bytes from which the output is stored past the cache, or None for never."""

    @property
    def rows(self) -> int:
        return 1


RowSchedule = CudaRows | CpuRows


def cpu_row_space(default: CpuRows) -> list[CpuRows]:
    """Streaming pays when the output is too large to stay in the cache, and reading ahead when the input is."""
    space = [
        default,
        CpuRows(4, streams_from=0),
        CpuRows(4, prefetches_output=True),
        CpuRows(4),
        CpuRows(4, reads_ahead=False),
        CpuRows(4, reads_ahead=False, streams_from=0),
        default._replace(ways=8),
        default._replace(ways=2),
        CpuRows(4, reads_ahead=False, prefetches_output=True),
    ]
    return list(dict.fromkeys(space))


def cuda_row_space(width: int, lanes: int, values: int, most_values: int) -> list[CudaRows]:
    """A thread takes `values` columns by default, `lanes` at a time, and has registers for `most_values`."""
    if lanes == 1:  # each column then needs an address and a predicate too
        values, most_values = values // 2, most_values // 2
    unroll = min(max(most_values // (2 * lanes), 2), 8)  # half of the registers, so that more blocks fit

    def taking(columns: int, block_threads: int = _BLOCK_THREADS, lanes: int = lanes) -> CudaRows:
        # Fewer than eight threads to a row would leave part of each 128-byte line unread.
        wanted = max(ceil_div(width, min(columns, most_values)), min(ceil_div(width, lanes), 8))
        threads = min(next_power_of_two(wanted), _MAX_ROW_THREADS)
        if width > threads * most_values:
            return rereading(threads)
        return CudaRows(threads, max(block_threads // threads, 1), True, lanes)

    def rereading(threads: int, unroll: int = unroll) -> CudaRows:
        return CudaRows(threads, 1, False, lanes, unroll)

    space = [
        taking(values),
        taking(2 * values),
        taking(values // 2),
        taking(values, block_threads=256),
        taking(4 * values),
        taking(values // 2, block_threads=256),
        taking(max(values // 4, lanes)),
        taking(2 * values, block_threads=256),
        taking(values, block_threads=512),
        taking(values, block_threads=64),
    ]
    if lanes > 1 and width <= _MAX_ROW_THREADS * values:  # smaller chunks leave fewer threads idle at a row's end
        space += [taking(values, lanes=lanes // 2), taking(values // 2, lanes=lanes // 2)]
    if width >= _MIN_REREAD_WIDTH:
        space += [rereading(512), rereading(256)]
    if width > _MAX_ROW_THREADS * values:
        space += [rereading(128), *(rereading(threads, unroll // 2) for threads in (512, 256, 128))]
    return list(dict.fromkeys(space))
