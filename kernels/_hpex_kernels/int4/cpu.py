"""Dequantising on the CPU. A task is a tile of one group's rows."""

from hidet.lang import cast, i32, i64, register_tensor, u32

from _hpex_kernels.int4.maths import biased, dequantized
from _hpex_kernels.int4.schedule import PER_WORD, CpuSchedule, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.packing import load_bytes, load_nibbles
from _hpex_kernels.lib.cpu.pairs import pair_loader, pair_storer
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller

_AHEAD = 512  # elements. A store that misses the cache holds up those behind it


def _nibble_loader(lanes: int, by_parity: bool):
    """`load(pair, packed, count)` puts one value at the bottom of each lane, in the order that `pair_loader` has."""
    most = 2 * lanes // PER_WORD

    @script
    def load_whole(pair: ~words, packed: ~u32):
        if by_parity:
            pair[0] = load_bytes(packed)
            pair[1] = pair[0] >> u32(4)
        else:
            pair[0], pair[1] = load_nibbles(packed), load_nibbles(packed + most // 2)

    @script
    def load_pair(pair: ~words, packed: ~u32, count: i32):
        if count >= 2 * lanes:
            load_whole(pair, packed)
        else:
            padded = register_tensor(u32, [most])
            for i in range(most):
                padded[i] = packed[smaller(i, count // PER_WORD - 1)]
            load_whole(pair, padded)

    return load_pair


def dequantize(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, columns, rows = target.lanes, schedule.columns, schedule.rows
    by_parity = problem.output == problem.scale == "bfloat16" and problem.zero_point in (None, "packed", "bfloat16")
    scales, outputs = Elements(problem.scale, lanes), Output(problem.output, lanes, schedule.streams_from)
    load_nibbles, load_scales = _nibble_loader(lanes, by_parity), pair_loader(problem.scale, lanes, by_parity)
    store, zero_pointer = pair_storer(problem.output, lanes, schedule.streams_from, by_parity), ~u32
    if problem.has_float_zeros:
        zero_pointer = Elements(problem.zero_point, lanes).pointer
    load_zeros = pair_loader(problem.zero_point, lanes, by_parity) if problem.has_float_zeros else None
    prefetch_pair = Elements(problem.output, lanes).row_prefetcher(2 * lanes)

    @script
    def widen(factors: ~vec, shifts: ~vec, scale: scales.pointer, zero_point: zero_pointer, column: i32, count: i32):
        load_scales(factors, scale + column, count)
        if problem.zero_point == "packed":
            bits = register_tensor(words, [2])
            load_nibbles(bits, zero_point + column // PER_WORD, count)
            shifts[0], shifts[1] = biased(problem, bits[0]), biased(problem, bits[1])
        elif problem.has_float_zeros:
            load_zeros(shifts, zero_point + column, count)

    @script
    def convert(packed: ~u32, factors: ~vec, shifts: ~vec, y: outputs.pointer, count: i32, streams: bool):
        if not streams:
            prefetch_pair(y + _AHEAD)
        bits = register_tensor(words, [2])
        load_nibbles(bits, packed, count)
        store(y, *[dequantized(problem, bits[i], shifts[i], factors[i]) for i in [0, 1]], count, streams)

    @script
    def int4(
        packed: ~u32,
        scale: scales.pointer,
        zero_point: zero_pointer,
        y: outputs.pointer,
        groups: i64,
        group_rows: i64,
        width: i64,
        packed_layout: Rows,
        scale_layout: Rows,
        zero_layout: Rows,
        workers: i64,
    ):
        across, down = ceil_div(width, columns), ceil_div(group_rows, rows)
        streams = outputs.should_stream(y, groups * group_rows * width)
        for worker in parallel(workers):
            factors, shifts = register_tensor(vec, [columns // lanes]), register_tensor(vec, [columns // lanes])
            for task in share_of(groups * down * across, workers).on(worker):
                first, top, group = task % across * columns, task // across % down * rows, task // (across * down)
                if group < groups:
                    tile_width, column = smaller(width - first, i64(columns)), cast(first, i32)
                    group_scale = scale + row_offset(group, *scale_layout)
                    group_zero = zero_point + row_offset(group, *zero_layout)
                    for step in range(smaller(group_rows - top, i64(rows))):
                        row = group * group_rows + top + step
                        source = packed + row_offset(row, *packed_layout) + column // PER_WORD
                        result = y + row * width + column
                        if step == 0:  # in the same loop, or full-size scales would be read while nothing is written
                            for at, count in chunks(tile_width, 2 * lanes):
                                own = [~factors[at // lanes], ~shifts[at // lanes]]
                                widen(*own, group_scale, group_zero, column + at, count)
                                convert(source + at // PER_WORD, *own, result + at, count, streams)
                        else:
                            for _, at, count in chunks(tile_width, 2 * lanes, 2):
                                own = [~factors[at // lanes], ~shifts[at // lanes]]
                                convert(source + at // PER_WORD, *own, result + at, count, streams)
            outputs.finish(streams)

    return [int4]
