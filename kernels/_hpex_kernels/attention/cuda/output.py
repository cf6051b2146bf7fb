"""The forward kernel's last step: from a block's sums to its rows of the output, or to its partial results."""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.parts import part_width
from _hpex_kernels.attention.cuda.softmax import normalizer
from _hpex_kernels.attention.cuda.sweep import Sweep
from _hpex_kernels.attention.cuda_schedule import NOTE_BYTES
from _hpex_kernels.attention.maths import AMAX_O, AMAX_S, Parameters, raise_amax
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.fp8 import elements_of
from _hpex_kernels.lib.cuda.note import Note
from _hpex_kernels.lib.cuda.reduce import WARP, reduce_lanes
from _hpex_kernels.lib.cuda.shared_tile import SharedTile, shared_at
from _hpex_kernels.lib.cuda.tile_copy import storer
from _hpex_kernels.lib.cuda.warp_tile import LANE, LANE_COLUMN, LANE_ROW, stager
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.script import script, unrolled

OUTPUT = Note(i64, i64)
"""The offset of the block's output or of its first partial result, and its rows."""


def _quad_stager(sweep: Sweep, staged: SharedTile) -> Function:
    outputs, quads = sweep.outputs, elements_of(staged.dtype, 4, sweep.target)

    @script
    def stage(start: i32, first_row: i32, sums: outputs.type):
        for r, quad in unrolled(outputs.lane_rows, outputs.lane_columns // 4):
            offset = staged.offset(first_row + LANE_ROW, outputs.column(0), 8 * r, 16 * quad)
            quads.store(shared_at(start + offset, staged.item), ~sums[r, 4 * quad])

    return stage


def _measurer(sweep: Sweep) -> Function:
    outputs, largest_size = sweep.outputs, reduce_lanes(larger_size, WARP)

    @script
    def measure(amaxes: ~f32, sums: outputs.type, totals: ~f32, rows: i32):
        """A row's top score weighs 1 before it is normalised. Channels past the last hold zeros."""
        weight, output = 0.0, 0.0
        for r in unrolled(outputs.lane_rows):
            if sweep.warp_row + outputs.row(r) < rows:
                weight = larger_size(weight, normalizer(totals[r]))
                for c in unrolled(outputs.lane_columns):
                    output = larger_size(output, sums[r, c])
        weight, output = largest_size(weight), largest_size(output)
        if LANE == 0:
            raise_amax(amaxes + AMAX_S, weight)
            raise_amax(amaxes + AMAX_O, output)

    return measure


def part_writer(sweep: Sweep) -> Function:
    """Straight from the registers, since the lanes of a row hold 32 neighbouring bytes or more."""
    problem, outputs, pairs, width = sweep.problem, sweep.outputs, Elements("float32", 2), part_width(sweep.problem)
    offset, rows = OUTPUT.at(sweep.tiles.forward_bytes(problem) - NOTE_BYTES)

    @script
    def write_parts(
        partials: ~f32, splits: i64, first_channel: i32, sums: outputs.type, tops: ~f32, totals: ~f32, boost: f32
    ):
        if problem.dropout:
            outputs.scale(sums, boost)
        ending = register_tensor(f32, [2])
        for r in unrolled(outputs.lane_rows):
            row = sweep.warp_row + outputs.row(r)
            if row < rows:
                part = partials + (offset + row * splits * problem.partial_floats)
                for pair in unrolled(outputs.lane_columns // 2):
                    channel = first_channel + outputs.column(2 * pair)
                    if channel < width:
                        pairs.store(part + channel, ~sums[r, 2 * pair])
                if LANE_COLUMN == 0 and first_channel == 0:
                    ending[0], ending[1] = tops[r], totals[r]
                    pairs.store(part + width, ending)

    return write_parts


def output_writer(sweep: Sweep) -> Function:
    """By way of shared memory."""
    problem, tiles, outputs = sweep.problem, sweep.tiles, sweep.outputs
    staged = SharedTile(problem.out_dtype, tiles.rows, tiles.values)
    stage = _quad_stager(sweep, staged) if problem.is_fp8 else stager(outputs, staged)
    store, measure = storer(staged, tiles.threads, problem.aligned), _measurer(sweep)
    offset, rows = OUTPUT.at(tiles.forward_bytes(problem) - NOTE_BYTES)

    @script
    def write_output(
        out: staged.pointer,
        stride: i64,
        channels: i32,
        sums: outputs.type,
        totals: ~f32,
        boost: f32,
        ending: Parameters(problem).Ending,
    ):
        for r in unrolled(outputs.lane_rows):
            factor = normalizer(totals[r]) * (boost if problem.dropout else 1.0)
            if problem.is_scaled:
                factor *= ending[0]
            for c in unrolled(outputs.lane_columns):
                sums[r, c] *= factor
        if problem.is_scaled:
            _, last_scale, amaxes = ending
            if cast(amaxes, i64) != 0:
                measure(amaxes, sums, totals, rows)
            outputs.scale(sums, last_scale)
        stage(0, sweep.warp_row, sums)
        syncthreads()
        store(out + offset, 0, rows, channels, stride)

    return write_output
