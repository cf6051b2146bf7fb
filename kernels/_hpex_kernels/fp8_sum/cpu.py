"""Along rows, a task is one sum. Along columns, it is those of a band of neighbours."""

from hidet.lang import cast, i32, i64, register_tensor

from _hpex_kernels.fp8_sum.schedule import CpuSchedule, Problem, piece_for
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.loops import chunks, in_registers, parallel, share_of
from _hpex_kernels.lib.cpu.vector import add, reduce_lanes, splat, vec
from _hpex_kernels.lib.script import script, smaller

_BAND = 4096  # its sums stay in the first cache, while each row's part is long enough to be prefetched


def sum_pieces(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, ways, piece = target.lanes, schedule.ways, piece_for(problem.along_rows)
    inputs, outputs = elements_of(problem.input, lanes), elements_of(problem.output, lanes)
    total = reduce_lanes(add, lanes, ways)

    @script
    def sum_row(y: outputs.pointer, x: inputs.pointer, terms: i32):
        sums = register_tensor(vec, [ways])
        for way in in_registers(ways):
            sums[way] = splat(0.0)
        for way, at, count in chunks(terms, lanes, ways):
            sums[way] += inputs.load(x + at, count)
        outputs.store(y, splat(total(sums)), 1)

    @script
    def sum_columns(y: outputs.pointer, x: inputs.pointer, terms: i32, width: i32, inner: i64):
        sums = register_tensor(vec, [_BAND // lanes])
        for vector in range(ceil_div(width, lanes)):
            sums[vector] = splat(0.0)
        for row in range(terms):
            for _, at, count in chunks(width, lanes, ways):
                sums[at // lanes] += inputs.load(x + row * inner + at, count)
        for at, count in chunks(width, lanes):
            outputs.store(y + at, sums[at // lanes], count)

    @script
    def fp8_sum(x: inputs.pointer, y: outputs.pointer, outer: i64, length: i64, inner: i64, workers: i64):
        pieces, across = ceil_div(length, piece), ceil_div(inner, _BAND)
        for worker in parallel(workers):
            for task in share_of(outer * pieces * across, workers).on(worker):
                line, first, column = task // across // pieces, task // across % pieces * piece, task % across * _BAND
                if line < outer:
                    place, source = y + task // across * inner + column, x + (line * length + first) * inner + column
                    terms = cast(smaller(length - first, i64(piece)), i32)
                    if problem.along_rows:
                        sum_row(place, source, terms)
                    else:
                        sum_columns(place, source, terms, cast(smaller(inner - column, i64(_BAND)), i32), inner)

    return [fp8_sum]
