"""How the CPU tiles a product, and cuts it into tasks."""

from typing import NamedTuple

from _hpex_kernels.gemm.problem import FEW_ROWS, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, WIDEST, Tiling, tilings, useful_workers

# What staging costs, in products: a column of B is worth so many more rows, and a row of A so many more columns.
_COLUMN_COST, _ROW_COST = 16, 8
_STREAMED_COLUMNS = 16  # the widest vector; in whole groups, a small layer would be shared out unevenly


class Tasks(NamedTuple):
    """The kernel's parameters of these names."""

    task_rows: int
    task_columns: int
    workers: int


class CpuSchedule(NamedTuple):
    """The fields of a `Tiling`, whose `block_rows` are one band of a task."""

    tile_rows: int
    tile_vectors: int
    depth: int
    block_rows: int
    block_columns: int
    few_rows: int
    bands: int
    """The most in a task. They share the staging of B."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(*self[:-1])

    @property
    def capacity(self) -> int:
        """The sums of a task."""
        return self.bands * self.block_rows * self.block_columns

    def tasks(self, problem: Problem, batches: int, rows: int, columns: int, depth: int, threads: int) -> Tasks:
        """Of the ways to give each worker the same number of tasks, the one whose busiest worker is done first."""
        streams_lines = rows <= self.few_rows and problem.a_along_depth and problem.b_along_depth
        unit = _STREAMED_COLUMNS if streams_lines else GROUP
        workers, groups = useful_workers(batches * rows, columns, depth, threads), ceil_div(columns, unit)
        least_down = ceil_div(rows, self.bands * self.block_rows)

        def cut(down: int) -> tuple[int, Tasks]:
            height = min(ceil_div(ceil_div(rows, down), self.tile_rows) * self.tile_rows, rows)
            widest = min(WIDEST, self.capacity // self.block_rows) if height <= self.block_rows else self.block_columns
            stacked = batches * ceil_div(rows, height)
            waves = ceil_div(stacked * ceil_div(groups, widest // unit), workers)
            width = ceil_div(groups, waves * workers // stacked) * unit
            time = waves * (height * width + _COLUMN_COST * width + _ROW_COST * height)
            return time, Tasks(height, width, min(workers, stacked * ceil_div(columns, width)))

        most_down = max(min(least_down + workers - 1, rows // 24), least_down)
        return min(map(cut, range(least_down, most_down + 1)))[1]


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    default, shallow, wide, narrow = tilings(target)
    # Pairs are multiplied twice as fast, so each further pass over the sums costs twice as much.
    depth = 384 if target.arch == "avx512_bf16" and problem.a not in ("float32", "float16") else default.depth
    # FP8 is paired only by staging, and a sum across lines goes through memory at every band.
    few_rows = FEW_ROWS if problem.b_along_depth and not problem.is_fp8 else default.few_rows
    schedules = [
        CpuSchedule(*default._replace(depth=depth, block_rows=96, block_columns=384, few_rows=few_rows), bands=11),
        CpuSchedule(*shallow._replace(block_rows=96, block_columns=384), bands=6),
        CpuSchedule(*wide._replace(block_rows=192, block_columns=768), bands=2),
        CpuSchedule(*narrow._replace(block_columns=192), bands=11),
    ]
    return [schedule if problem.few_rows else schedule._replace(few_rows=0) for schedule in schedules]
