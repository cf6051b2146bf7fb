"""Moving features of equal width within each sample, and the gradient of that. A bad pick gives zeros."""

from hidet.ir.expr import Expr
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u32
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS, Elements, four_zeros
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.sparse.cuda import uses
from _hpex_kernels.sparse.maths import INDEX, ITEM, NO_USE, is_below
from _hpex_kernels.sparse.schedule import CudaSchedule, Features, Gradient


class _Grid:
    """Each thread takes a few units of the result, a block's width apart."""

    def __init__(self, schedule: CudaSchedule):
        self.threads, self.units = schedule.threads, 2 * schedule.chunks
        self.tile = tile = self.threads * self.units

        @script
        def locate(place: ~i32, unit: i32, features: i64, width: i64):
            """The sample, the feature and the column. Only the block's start needs a division in 64 bits."""
            start = cast(blockIdx.x, i64) * tile
            column = cast(start % width, u32) + cast(unit * self.threads + threadIdx.x, u32)
            row = cast(start // width, u32) + column // cast(width, u32)
            place[0], place[1], place[2] = (
                row // cast(features, u32),
                row % cast(features, u32),
                column % cast(width, u32),
            )

        self.locate = locate

    def position(self, unit: Expr) -> Expr:
        return cast(blockIdx.x, i64) * self.tile + (unit * self.threads + threadIdx.x)


def forward(problem: Features, schedule: CudaSchedule, target: Target):
    pick, grid = INDEX[problem.permute], _Grid(schedule)
    unit = ITEM.get(problem.unit_bytes, WORDS[4])
    zero = unit(0) if problem.unit_bytes in ITEM else four_zeros()

    @script
    def permute_features(
        permute: ~pick, x: ~unit, y: ~unit, batch: i64, rows: i64, picks: i64, width: i64, stride: i64
    ):
        attrs.cuda.grid_dim = ceil_div(batch * picks * width, grid.tile)
        attrs.cuda.block_dim = schedule.threads
        place, values = register_tensor(i32, [3]), register_tensor(unit, [grid.units])
        for i in unrolled(grid.units):
            grid.locate(place, i, picks, width)
            values[i] = zero
            if place[0] < batch and is_below(permute[place[1]], rows):
                values[i] = x[place[0] * stride + permute[place[1]] * width + place[2]]
        for i in unrolled(grid.units):
            if grid.position(i) < batch * picks * width:
                y[grid.position(i)] = values[i]

    return [permute_features]


def backward(problem: Gradient, schedule: CudaSchedule, target: Target):
    """`width` and `stride` count units of `lanes` values."""
    pick, grid, lanes = INDEX[problem.permute], _Grid(schedule), problem.lanes
    elements = Elements(problem.dtype, lanes)

    @script
    def start(
        permute: ~pick,
        grad: elements.pointer,
        result: elements.pointer,
        latest: ~i32,
        earlier: ~i32,
        batch: i64,
        rows: i64,
        picks: i64,
        width: i64,
        stride: i64,
        in_order: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, uses.THREADS)
        attrs.cuda.block_dim = uses.THREADS
        uses.forget_uses(latest, rows)

    @script
    def permute_features_backward(
        grad: elements.pointer,
        result: elements.pointer,
        latest: ~i32,
        earlier: ~i32,
        batch: i64,
        rows: i64,
        width: i64,
        stride: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(batch * rows * width, grid.tile)
        attrs.cuda.block_dim = schedule.threads
        place, sums, terms = register_tensor(i32, [3]), register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        for i in unrolled(grid.units):
            grid.locate(place, i, rows, width)
            if place[0] < batch:
                for lane in unrolled(lanes):
                    sums[lane] = 0.0
                use = latest[place[1]]
                while use != NO_USE:
                    elements.load(terms, grad + (place[0] * stride + use * width + place[2]) * lanes)
                    for lane in unrolled(lanes):
                        sums[lane] += terms[lane]
                    use = earlier[use]
                elements.store(result + grid.position(i) * lanes, sums)

    return [start, *uses.linking_stages(problem.permute), permute_features_backward]
