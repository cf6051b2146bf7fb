"""Each row is cut into chunks of one size, and a worker (a CPU thread or a CUDA block) takes one chunk at a time.

So the order of every sum follows from the sizes and the schedule alone, and measures repeat bit for bit.
"""

from typing import NamedTuple

from _hpex_kernels.kernel import ITEM_BYTES, Kernel, Target
from _hpex_kernels.multi_tensor.rules import RULES

ROW_INTEGERS = ("first_chunk", "size", "number")
"""A table has these for every row, one after the other, and then each column's addresses."""

# A kernel's parameters may always take 4,096 bytes, and 32,764 since CUDA 12.1. The rest is for the other arguments.
_SHORT_TABLE_WORDS, _LONG_TABLE_WORDS = 488, 4072
_MOST_SHORT_LAUNCHES = 5
_UNLIMITED_WORDS = 2**40
_ITEM_BYTES = {**ITEM_BYTES, "float8_e4m3fn": 1, "float8_e5m2": 1, "int16": 2}


class Problem(NamedTuple):
    rule: str
    dtypes: tuple[str, ...]
    """One for each of the rule's columns."""
    table_words: int

    @property
    def most_rows(self) -> int:
        """In one launch."""
        return self.table_words // (len(ROW_INTEGERS) + len(self.dtypes))

    @property
    def stream_dtypes(self) -> tuple[str, ...]:
        return self.dtypes[: len(RULES[self.rule].streams)]

    @property
    def item_bytes(self) -> list[int]:
        return [_ITEM_BYTES[dtype] for dtype in self.stream_dtypes]

    @property
    def cuda_lanes(self) -> int:
        """How many values a thread moves at once, so that its widest access has 16 bytes."""
        return 16 // max(self.item_bytes)


def problem_for(rule: str, dtypes: tuple[str, ...], rows: int, target: Target) -> Problem:
    """A launch copies the whole of its table, so a GPU gets the long one only where it saves many launches."""
    if target.is_cpu:
        return Problem(rule, dtypes, _UNLIMITED_WORDS)
    short = Problem(rule, dtypes, _SHORT_TABLE_WORDS)
    return short if rows <= _MOST_SHORT_LAUNCHES * short.most_rows else Problem(rule, dtypes, _LONG_TABLE_WORDS)


class CpuSchedule(NamedTuple):
    chunk: int
    """Elements that a thread takes at a time."""
    ways: int
    """Places in the chunk that it works on at once."""
    prefetch_bytes: int
    """How far ahead of each place memory is prefetched, or 0 for not at all."""


class CudaSchedule(NamedTuple):
    chunk: int
    """Elements that a block takes at a time."""
    ways: int
    """Accesses that each thread has in flight for each column."""
    threads: int


Schedule = CpuSchedule | CudaSchedule


def _space(problem: Problem, target: Target) -> list[Schedule]:
    # Memory is kept busy by about four accesses at once: for a CUDA thread, and for a core's prefetcher.
    ways = max(4 // len(problem.stream_dtypes), 1)
    if target.is_cpu:
        return [
            CpuSchedule(1 << 17, ways, 512),
            CpuSchedule(1 << 17, ways, 256),
            CpuSchedule(1 << 17, 2 * ways, 512),
            CpuSchedule(1 << 19, ways, 512),
            CpuSchedule(1 << 14, 1, 512),
            CpuSchedule(1 << 17, ways, 1024),
            CpuSchedule(1 << 17, ways, 0),
        ]
    return [
        CudaSchedule(8192, ways, 256),
        CudaSchedule(16384, 2 * ways, 256),
        CudaSchedule(4096, ways, 128),
        CudaSchedule(32768, ways, 512),
        CudaSchedule(4096, ways, 256),
        CudaSchedule(8192, 2 * ways, 128),
        CudaSchedule(65536, 2 * ways, 512),
        CudaSchedule(16384, ways, 256),
        CudaSchedule(2048, 1, 128),
    ]


MULTI_TENSOR = Kernel("multi_tensor", _space, "multi_tensor.cpu:build", "multi_tensor.cuda:build")
