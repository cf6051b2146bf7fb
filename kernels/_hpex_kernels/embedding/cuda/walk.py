"""CUDA's passes over every index. A warp takes a span of them, whatever the bags."""

from hidet.ir.func import Function
from hidet.ir.type import BaseType
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.embedding.bags import Bags, Reader, entry_writers, is_row
from _hpex_kernels.embedding.pooling import NOBODY
from _hpex_kernels.embedding.schedule import BagProblem, ProductProblem, Walk
from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import WARP, add, reduce_lanes
from _hpex_kernels.lib.script import script, unrolled

_WARPS = 8
_TEAM = 8  # the lanes that share a product, whose loads then fill a line


def _stage(reader: Reader, span: int, team: int, own_types: list[BaseType], visit: Function) -> Function:
    """Each team of lanes calls `visit(position, bag, share, is_single, ...)` in step, even past the last index.

    `bag` is the pooled bag that holds the position, and `is_single` says whether the bag of that number takes it too.
    """
    Own, indices_of_warp = meta.types(own_types), repeat(span * team // WARP) * spatial(WARP // team)

    @script
    def walk(own: Own, parameters: reader.type, rows: i64):
        bags, bounds = Bags(*parameters), register_tensor(i32, [2])
        attrs.cuda.grid_dim = ceil_div(bags.positions, _WARPS * span)
        attrs.cuda.block_dim = _WARPS * WARP
        first = (blockIdx.x * _WARPS + threadIdx.x // WARP) * span
        low = reader.find_segment(first, 0, cast(bags.segments, i32), *bags)
        high = reader.find_segment(first + span - 1, 0, cast(bags.segments, i32), *bags) + 1
        for step in indices_of_warp.on(threadIdx.x % WARP // team):
            position, is_single = first + step, False
            bag = reader.find_segment(position, low, high, *bags)
            reader.read_bounds(bounds, bags.table_of(bag), bag, *bags)
            is_pooled = bounds[0] <= position < bounds[1] and bags.field("single", bags.table_of(bag)) < 0
            if bags.singles > 0 and position < bags.segments:
                is_single = bags.field("single", bags.table_of(position)) >= 0
            visit(position, bag if is_pooled else NOBODY, reader.share(bounds), is_single, rows, *own, *bags)

    return walk


def entries(problem: BagProblem, schedule: Walk, target: Target):
    reader = Reader(problem)
    own_types, write_blank, write_entry = entry_writers(reader)

    @script
    def write_entries(
        position: i32,
        bag: i32,
        share: f32,
        is_single: bool,
        rows: i64,
        own: meta.types(own_types),
        parameters: reader.type,
    ):
        bags = Bags(*parameters)
        if bag != NOBODY:
            write_entry(position, bags.table_of(bag), bag, position, share, rows, *own, *bags)
        elif position < bags.positions:
            write_blank(position, rows, *own)
        if is_single:
            table = bags.table_of(position)
            write_entry(reader.single_slot(bags, table, position), table, position, position, 1.0, rows, *own, *bags)

    return [_stage(reader, schedule.span, 1, own_types, write_entries)]


def products(problem: ProductProblem, schedule: Walk, target: Target):
    """The gradient of each index's weight: the product of its row with its bag's gradient."""
    reader, lanes = Reader(problem.bags), min(problem.alignment, access_lanes(problem.table, problem.grad))
    tables, grads, total = Elements(problem.table, lanes), Elements(problem.grad, lanes), reduce_lanes(add, _TEAM)

    @script
    def my_terms(position: i32, bag: i32, weights: tables.pointer, grad: grads.pointer, parameters: reader.type) -> f32:
        bags, terms = Bags(*parameters), 0.0
        index, table, column = bags.index_at(position), bags.table_of(bag), threadIdx.x % _TEAM * lanes
        width = bags.small("width", table)
        while column < width and is_row(index, bags.field("rows", table)):
            row, piece = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
            tables.load(row, weights + bags.field("start", table) + index * width + column)
            grads.load(piece, grad + bags.pooled_at(table, bag) + column)
            for lane in unrolled(lanes):
                terms += row[lane] * piece[lane]
            column += _TEAM * lanes
        return terms

    @script
    def write_product(
        position: i32,
        bag: i32,
        share: f32,
        is_single: bool,
        rows: i64,
        results: ~f32,
        weights: tables.pointer,
        grad: grads.pointer,
        parameters: reader.type,
    ):
        terms = 0.0
        if bag != NOBODY:
            terms = my_terms(position, bag, weights, grad, *parameters) * share
        if is_single:
            terms += my_terms(position, position, weights, grad, *parameters)
        product = total(terms)
        if threadIdx.x % _TEAM == 0 and position < Bags(*parameters).positions:
            results[position] = product

    return [_stage(reader, schedule.span, _TEAM, [~f32, tables.pointer, grads.pointer], write_product)]
