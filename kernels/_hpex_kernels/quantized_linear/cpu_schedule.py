"""How the CPU tiles the product, and cuts it into tasks."""

from typing import NamedTuple

from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.matmul.tiling import useful_workers
from _hpex_kernels.quantized_linear.problem import GROUP, PANEL, Problem

DIGITS: dict[Dtype, int] = {"bfloat16": 1, "float16": 2, "float32": 2}
"""The 16-bit integers that stand for one input. Each digit of a row is multiplied as a line of its own."""
RECORD = GROUP // 2 + 2
"""The words that hold one group of a line."""
_SHORTEST = 32  # rows in a task; with fewer, reading the weights once more costs what is gained


class Tasks(NamedTuple):
    """The kernel's parameters of these names."""

    task_rows: int
    task_panels: int
    workers: int
    worker_words: int
    """Each worker's share of `scratch`."""


class CpuSchedule(NamedTuple):
    tile_lines: int
    tile_panels: int
    """The sums that stay in registers."""
    lead: int = 2048
    """How many bytes ahead the codes are prefetched."""
    band_words: int = 1 << 16
    """Of a task's lines, which should stay in the second cache."""

    def tasks(self, problem: Problem, rows: int, columns: int, depth: int, threads: int) -> Tasks:
        """Workers share out the rows if there are many, and otherwise the weights."""
        workers, panels = useful_workers(rows, columns, depth, threads), ceil_div(columns, PANEL)
        digits, line_words = DIGITS[problem.dtype], max(ceil_div(depth, GROUP), 1) * RECORD
        down = ceil_div(rows, max(self.band_words // (digits * line_words), _SHORTEST))
        if rows >= workers * _SHORTEST and rows >= columns // 16:
            down, across = ceil_div(down, workers) * workers, 1
        else:
            across = workers
        lines = ceil_div(ceil_div(rows, down) * digits, self.tile_lines) * self.tile_lines
        return Tasks(lines // digits, ceil_div(panels, across), workers, ceil_div(lines * line_words, 32) * 32)


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    if target.lanes == 8:
        tiles = [(4, 1), (2, 2), (2, 3), (6, 1)]
    else:
        tiles = [(4, 3), (4, 4), (8, 3), (4, 2), (8, 2), (6, 3)]
    if problem.few_rows:  # the panels are the streams that are read side by side
        return [CpuSchedule(*tile, lead=lead) for lead in (2048, 1024, 512, 4096) for tile in tiles]
    return [CpuSchedule(*tile, band_words=1 << power) for power in (16, 15, 17) for tile in tiles]
