from hidet.lang import attrs, cast, f32, i64, register_tensor, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.cross_entropy.schedule import Scaling, Tiles
from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script, unrolled


def build(problem: Scaling, schedule: Tiles, target: Target):
    lanes, threads = access_lanes(problem.output) if problem.aligned else 1, schedule.size
    floats, outputs = Elements("float32", lanes), Elements(problem.output, lanes)

    @script
    def rescale(out: outputs.pointer, sums: ~f32, grad: ~f32, divisor: ~f32, size: i64):
        attrs.cuda.grid_dim = ceil_div(size, threads * lanes)
        attrs.cuda.block_dim = threads
        values = register_tensor(f32, [lanes])
        for task in spatial(threads).on(threadIdx.x):
            at = (cast(blockIdx.x, i64) * threads + task) * lanes
            if at < size:
                floats.load(values, (out if problem.in_place else sums) + at)
                factor = grad[0] / divisor[0]
                for i in unrolled(lanes):
                    values[i] *= factor
                outputs.store(out + at, values)

    return [rescale]
