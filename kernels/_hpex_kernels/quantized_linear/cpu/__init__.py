"""The product on the CPU. A task rounds its rows to digits, and then streams its share of the weights past them."""

from hidet.lang import cast, i32, i64, meta, u16, u32

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.quantized_linear.cpu.digits import rows_rounder
from _hpex_kernels.quantized_linear.cpu.tiles import Tile
from _hpex_kernels.quantized_linear.cpu_schedule import DIGITS, CpuSchedule
from _hpex_kernels.quantized_linear.problem import GROUP, PANEL, Problem


def _tiles(problem: Problem, schedule: CpuSchedule, lanes: int) -> list[Tile]:
    """Lower ones serve the calls that have fewer lines."""
    lower = [lines for lines in (1, 2, 4) if problem.few_rows and DIGITS[problem.dtype] <= lines < schedule.tile_lines]
    tiles = [Tile(problem, lanes, lines, max(schedule.tile_panels, 2)) for lines in lower]
    return [*tiles, Tile(problem, lanes, schedule.tile_lines, schedule.tile_panels)]


def build(problem: Problem, schedule: CpuSchedule, target: Target):
    pointer, round_rows = Elements(problem.dtype, target.lanes).pointer, rows_rounder(problem, target.lanes)
    tiles = _tiles(problem, schedule, target.lanes)
    choices = [
        (low, tile.lines, tile.primer(schedule.lead), tile.task_runner(schedule.lead))
        for low, tile in zip([0, *(tile.lines for tile in tiles)], tiles)
    ]

    @script
    def quantized_linear(
        x: pointer,
        codes: ~u32,
        scales: ~u16,
        bias: pointer,
        out: pointer,
        scratch: ~u32,
        rows: i64,
        columns: i64,
        depth: i64,
        x_step: i64,
        task_rows: i64,
        task_panels: i64,
        workers: i64,
        worker_words: i64,
    ):
        panels, groups = ceil_div(columns, PANEL), ceil_div(depth, GROUP)
        across = ceil_div(panels, task_panels)
        for worker in parallel(workers):
            records, task = scratch + worker * worker_words, cast(worker, i64)
            while task < ceil_div(rows, task_rows) * across:
                top, first = task // across * task_rows, task % across * task_panels
                height = cast(smaller(rows - top, task_rows), i32)
                own_panels = [cast(first, i32), cast(smaller(panels - first, task_panels), i32)]
                wanted = smaller(height * DIGITS[problem.dtype], i32(schedule.tile_lines))
                for low, lines, prime, multiply in meta.each(choices):
                    if low < wanted and wanted <= lines:
                        prime(codes, scales, *own_panels, groups)
                        round_rows(records, x + top * x_step, x_step, height, depth, lines)
                        multiply(
                            out + top * columns, bias, records, codes, scales, height, *own_panels, columns, groups
                        )
                task += workers

    return [quantized_linear]
