"""The rotation on the CPU."""

from hidet.lang import cast, i32, i64, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import even_items, odd_items, vec, weave_first, weave_second
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.rope.maths import turned
from _hpex_kernels.rope.schedule import CpuSchedule, Problem, TablesProblem


def pair_loader(problem: Problem | TablesProblem, elements: Elements, lanes: int):
    """A function that loads `count` pairs from pair `at` on, as a vector of first and one of second members."""
    half, by_halves = problem.rotary // 2, problem.pairing == "halves"

    @script
    def load_pairs(pairs: ~vec, row: elements.pointer, at: i32, count: i32):
        if by_halves:
            pairs[0], pairs[1] = elements.load(row + at, count), elements.load(row + half + at, count)
        else:
            low, high = elements.load(row + 2 * at, 2 * count), elements.load(row + 2 * at + lanes, 2 * count - lanes)
            pairs[0], pairs[1] = even_items(low, high), odd_items(low, high)

    return load_pairs


def pair_storer(problem: Problem | TablesProblem, outputs: Output, lanes: int):
    half, by_halves = problem.rotary // 2, problem.pairing == "halves"

    @script
    def store_pairs(row: outputs.pointer, at: i32, count: i32, streams: bool, first: vec, second: vec):
        if by_halves:
            outputs.store(row + at, first, count, streams)
            outputs.store(row + half + at, second, count, streams)
        else:
            outputs.store(row + 2 * at, weave_first(first, second), 2 * count, streams)
            outputs.store(row + 2 * at + lanes, weave_second(first, second), 2 * count - lanes, streams)

    return store_pairs


def rotate(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, width, rotary, run = target.lanes, problem.width, problem.rotary, schedule.run
    inputs, cosines, sines = (Elements(dtype, lanes) for dtype in problem[:3])
    outputs, prefetch_row = Output(problem.output, lanes, schedule.streams_from), inputs.row_prefetcher(width)
    load_x, load_cos, load_sin = (pair_loader(problem, elements, lanes) for elements in (inputs, cosines, sines))
    store_y = pair_storer(problem, outputs, lanes)

    @script
    def rotate_row(x: inputs.pointer, cos: cosines.pointer, sin: sines.pointer, y: outputs.pointer, streams: bool):
        for at, count in chunks(rotary // 2, lanes):
            values, c, s = register_tensor(vec, [2]), register_tensor(vec, [2]), register_tensor(vec, [2])
            load_x(values, x, at, count)
            load_cos(c, cos, at, count)
            if problem.pairing == "cached":
                store_y(y, at, count, streams, *turned(values, [c[0], c[0]], [c[1], c[1]], problem.backward))
            else:
                load_sin(s, sin, at, count)
                store_y(y, at, count, streams, *turned(values, c, s, problem.backward))
        for column, count in chunks(width - rotary, lanes):
            outputs.store(y + rotary + column, inputs.load(x + rotary + column, count), count, streams)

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
        runs, streams = cast(ceil_div(inner, run), i32), outputs.should_stream(y, outer * middle * inner * width)
        for worker in parallel(workers):
            for task in share_of(outer * runs * middle, workers).on(worker):
                j, first, k = task % cast(middle, i32), task // cast(middle, i32) % runs * run, task // (middle * runs)
                if k < outer:
                    for step in range(smaller(cast(inner, i32) - first, i32(run))):
                        index = [first + step, j, k]
                        cos_row, sin_row = cos + offset_at(index, cos_strides), sin + offset_at(index, sin_strides)
                        if problem.indexed:  # the host has checked the ids
                            position = ids[offset_at(index, id_strides)]
                            cos_row, sin_row = cos + position * cos_strides[0], sin + position * sin_strides[0]
                        y_row = y + ((k * middle + j) * inner + first + step) * width
                        if schedule.rows_ahead > 0:
                            prefetch_row(x + offset_at(index, x_strides) + schedule.rows_ahead * x_strides[0])
                        rotate_row(x + offset_at(index, x_strides), cos_row, sin_row, y_row, streams)
            outputs.finish(streams)

    return [rope]
