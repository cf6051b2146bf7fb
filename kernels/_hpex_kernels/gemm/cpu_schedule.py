"""How the CPU tiles a product, and cuts it into tasks."""

import functools
import itertools
from typing import NamedTuple

from _hpex_kernels.gemm.problem import FEW_ROWS, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, WIDEST, Tiling, tilings, useful_workers

# What staging costs, in products: a column of B is worth so many more rows, and a row of A so many more columns.
_COLUMN_COST, _ROW_COST = 16, 8
_STREAMED_COLUMNS = 16  # the widest vector; in whole groups, a small layer would be shared out unevenly
_TALLEST = 1056  # rows in a task
_STACK_WORDS = 720_000  # for a task's sums and staged operands, which leaves room within 3 MiB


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
    streams: int
    lead: int
    pieces: int = 1
    """The least tasks for each thread. With more than one, a thread takes the next task when it is free."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(*self[: len(Tiling._fields)])

    @property
    def bands(self) -> int:
        """The most in a task. They share the staging of B."""
        staged = (self.depth + 16) * (self.block_rows + 32 + self.block_columns)
        return min(_TALLEST // self.block_rows, (_STACK_WORDS - staged) // (self.block_rows * self.block_columns))

    @property
    def capacity(self) -> int:
        """The sums of a task."""
        return self.bands * self.block_rows * self.block_columns

    def tasks(self, problem: Problem, batches: int, rows: int, columns: int, depth: int, threads: int) -> Tasks:
        """Of the ways to give each worker the same number of tasks, the one whose busiest worker is done first."""
        streams_lines = rows <= self.few_rows and problem.a_along_depth and problem.b_along_depth
        unit = _STREAMED_COLUMNS if streams_lines else GROUP
        workers, groups = useful_workers(batches * rows, columns, depth, threads), ceil_div(columns, unit)
        least_down, least_waves = ceil_div(rows, self.bands * self.block_rows), self.pieces if workers > 1 else 1

        def cut(down: int) -> tuple[int, Tasks]:
            height = min(ceil_div(ceil_div(rows, down), self.tile_rows) * self.tile_rows, rows)
            widest = min(WIDEST, self.capacity // self.block_rows) if height <= self.block_rows else self.block_columns
            stacked = batches * ceil_div(rows, height)
            waves = max(ceil_div(stacked * ceil_div(groups, widest // unit), workers), least_waves)
            width = ceil_div(groups, waves * workers // stacked) * unit
            count = stacked * ceil_div(columns, width)
            # If the workers can share out the rows evenly, each also gets the narrow last task of its rows.
            is_even = ceil_div(rows, height) % workers == 0
            own_columns, own_tasks = (
                (stacked // workers * columns, count // workers) if is_even else (waves * width, waves)
            )
            time = (height + _COLUMN_COST) * own_columns + _ROW_COST * height * own_tasks
            return time, Tasks(height, width, count if least_waves > 1 else min(workers, count))

        most_down = max(min(least_down + workers - 1, rows // 24), least_down)
        return min(map(cut, range(least_down, most_down + 1)))[1]


def _varied(schedule: CpuSchedule, **choices: tuple[int, ...]) -> list[CpuSchedule]:
    """With every combination of the choices and its own values. It comes first."""
    values = ((getattr(schedule, name), *others) for name, others in choices.items())
    return [schedule._replace(**dict(zip(choices, each, strict=True))) for each in itertools.product(*values)]


def _for_few_rows(default: CpuSchedule, problem: Problem) -> list[CpuSchedule]:
    """Reading B takes all the time, so what matters is how it is streamed, and up to how many rows."""
    ways = _varied(default, streams=(2, 1, 8), lead=(512, 4096), pieces=(4,)) if problem.b_along_depth else []
    return [*_varied(default, few_rows=(4, 8, FEW_ROWS), pieces=(4,)), *ways]


def _for_many_rows(default: CpuSchedule, target: Target) -> list[CpuSchedule]:
    narrow = tilings(target)[-1]
    blocks = [*_varied(default, block_rows=(264, 48)), *_varied(default, block_columns=(768, 192))]
    blocks.append(default._replace(tile_rows=narrow.tile_rows, tile_vectors=narrow.tile_vectors))
    schedules = (schedule for block in blocks for schedule in _varied(block, depth=(640, 128), pieces=(4,)))
    return [schedule for schedule in schedules if schedule.bands]


@functools.cache
def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    tiling = tilings(target)[0]._replace(block_rows=96, block_columns=384)
    if target.arch == "avx512_bf16" and problem.a not in ("float32", "float16"):
        tiling = tiling._replace(depth=384)  # pairs multiply twice as fast, so a pass over the sums costs twice as much
    if not (problem.few_rows and problem.a_along_depth):
        return [*dict.fromkeys(_for_many_rows(CpuSchedule(*tiling._replace(few_rows=0)), target))]
    # FP8 is paired only by staging, and a sum across lines goes through memory at every band.
    few_rows = FEW_ROWS if problem.b_along_depth and not problem.is_fp8 else tiling.few_rows
    return [*dict.fromkeys(_for_few_rows(CpuSchedule(*tiling._replace(few_rows=few_rows)), problem))]
