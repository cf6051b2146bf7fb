from hidet.lang import cast, f32, i64

from _hpex_kernels.cross_entropy.schedule import Scaling, Tiles
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel
from _hpex_kernels.lib.script import script, smaller


def build(problem: Scaling, schedule: Tiles, target: Target):
    floats, outputs, tile = Elements("float32", target.lanes), Elements(problem.output, target.lanes), schedule.size

    @script
    def rescale(out: outputs.pointer, sums: ~f32, grad: ~f32, divisor: ~f32, size: i64):
        for task in parallel(ceil_div(size, tile)):
            first, factor = cast(task, i64) * tile, grad[0] / divisor[0]
            source = (out if problem.in_place else sums) + first
            for at, count in chunks(smaller(size - first, i64(tile)), target.lanes):
                outputs.store(out + first + at, floats.load(source + at, count) * factor, count)

    return [rescale]
