"""The rotation on CUDA. A task is two chunks of one row, which between them hold whole pairs."""

import math

from hidet.ir.expr import Expr
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.rope.maths import turned
from _hpex_kernels.rope.schedule import CudaSchedule, Pairing, Problem


def pair_spacing(pairing: Pairing, rotary: int, lanes: int) -> tuple[int, int, int, int]:
    """The steps between tasks and between a task's two chunks in the row. Then those between pairs and between a
    pair's two members, in the registers that hold both chunks."""
    return (lanes, rotary // 2, 1, lanes) if pairing == "halves" else (2 * lanes, lanes, 2, 1)


def rotate(problem: Problem, schedule: CudaSchedule, target: Target):
    lanes, width, rotary = problem.cuda_lanes, problem.width, problem.rotary
    inputs, cosines, sines, outputs = (Elements(dtype, lanes) for dtype in problem[:4])
    row_tasks, block_tasks = ceil_div(width, 2 * lanes), schedule.tasks * schedule.threads
    task_step, chunk_gap, pair_step, member_gap = pair_spacing(problem.pairing, rotary, lanes)

    def pair(registers: Expr, i: int):
        return [registers[i * pair_step], registers[i * pair_step + member_gap]]

    @script
    def turn_chunks(x: inputs.pointer, cos: cosines.pointer, sin: sines.pointer, y: outputs.pointer, known: bool):
        """A position that the tables do not have gives NaN, and reads nothing of them."""
        values, c, s, results = [register_tensor(f32, [2 * lanes]) for _ in [0, 1, 2, 3]]
        for i in unrolled(2 * lanes):
            c[i], s[i] = math.nan, math.nan
        for chunk in unrolled(2):
            inputs.load(~values[chunk * lanes], x + chunk * chunk_gap)
            if known:
                cosines.load(~c[chunk * lanes], cos + chunk * chunk_gap)
                if problem.pairing != "cached":
                    sines.load(~s[chunk * lanes], sin + chunk * chunk_gap)
        for i in unrolled(lanes):
            if problem.pairing == "cached":
                tables = [[c[2 * i], c[2 * i]], [c[2 * i + 1], c[2 * i + 1]]]
            else:
                tables = [pair(c, i), pair(s, i)]
            results[i * pair_step], results[i * pair_step + member_gap] = turned(
                pair(values, i), *tables, problem.backward
            )
        for chunk in unrolled(2):
            outputs.store(y + chunk * chunk_gap, ~results[chunk * lanes])

    @script
    def copy_chunks(x: inputs.pointer, y: outputs.pointer, column: i32):
        values = register_tensor(f32, [lanes])
        for chunk in unrolled(2):
            if column + chunk * lanes < width:
                inputs.load(values, x + chunk * lanes)
                outputs.store(y + chunk * lanes, values)

    @script
    def rope(
        x: inputs.pointer,
        cos: cosines.pointer,
        sin: sines.pointer,
        ids: ~i64,
        y: outputs.pointer,
        inner: i64,
        middle: i64,
        outer: i64,
        x_strides: Strides,
        cos_strides: Strides,
        sin_strides: Strides,
        id_strides: Strides,
        positions: i64,
        workers: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(inner * middle * outer * row_tasks, block_tasks)
        attrs.cuda.block_dim = schedule.threads
        for in_block in (repeat(schedule.tasks, attrs="u") * spatial(schedule.threads)).on(threadIdx.x):
            task = cast(blockIdx.x, i64) * block_tasks + in_block
            row, column = cast(task // row_tasks, i32), cast(task % row_tasks, i32) * task_step
            plane = row // cast(inner, i32)
            index = [row % cast(inner, i32), plane % cast(middle, i32), plane // cast(middle, i32)]
            if index[2] < outer:
                source, result = x + offset_at(index, x_strides) + column, y + cast(row, i64) * width + column
                cos_row, sin_row, known = cos + offset_at(index, cos_strides), sin + offset_at(index, sin_strides), True
                if problem.indexed:
                    position = ids[offset_at(index, id_strides)]
                    known = 0 <= position < positions
                    cos_row, sin_row = cos + position * cos_strides[0], sin + position * sin_strides[0]
                if rotary < width and column >= rotary:
                    copy_chunks(source, result, column)
                else:
                    turn_chunks(source, cos_row + column, sin_row + column, result, known)

    return [rope]
