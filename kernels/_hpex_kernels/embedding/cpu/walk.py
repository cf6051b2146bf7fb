"""The CPU's passes over every index, in tasks of equal length whatever the bags."""

from hidet.ir.func import Function
from hidet.ir.type import BaseType
from hidet.lang import cast, f32, i32, i64, meta, register_tensor

from _hpex_kernels.embedding.bags import Bags, Reader, entry_writers, is_row
from _hpex_kernels.embedding.schedule import BagProblem, ProductProblem, Walk
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel
from _hpex_kernels.lib.cpu.vector import add, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller

_ROWS_AHEAD = 8


def _stage(reader: Reader, span: int, own_types: list[BaseType], clear: Function, visit: Function) -> Function:
    """Calls `clear` for each index, and then `visit` for each use of one. `Reader.single_slot` explains the slots."""
    Own = meta.types(own_types)

    @script
    def walk_pooled(first: i32, end: i32, rows: i64, own: Own, parameters: reader.type):
        bags, bounds = Bags(*parameters), register_tensor(i32, [2])
        for step in range(end - first):
            clear(first + step, rows, *own)
        bag = reader.find_segment(first, 0, cast(bags.segments, i32), *bags)
        while bag < bags.segments and bags.offset(bag) < end and bags.singles < bags.tables:
            table = bags.table_of(bag)
            reader.read_bounds(bounds, table, bag, *bags)
            start, share = larger(bounds[0], first), reader.share(bounds)
            if bags.field("single", table) < 0:
                for step in range(smaller(bounds[1], end) - start):
                    visit(start + step, table, bag, start + step, share, rows, *own, *bags)
            bag += 1

    @script
    def walk(own: Own, parameters: reader.type, rows: i64):
        bags = Bags(*parameters)
        for task in parallel(ceil_div(bags.positions, span), uneven=True):
            first, end = task * span, cast(smaller(cast(task + 1, i64) * span, bags.positions), i32)
            walk_pooled(first, end, rows, *own, *bags)
            if bags.singles > 0:
                for step in range(smaller(end, cast(bags.segments, i32)) - first):
                    bag = first + step
                    table = bags.table_of(bag)
                    if bags.field("single", table) >= 0:
                        visit(reader.single_slot(bags, table, bag), table, bag, bag, 1.0, rows, *own, *bags)

    return walk


def entries(problem: BagProblem, schedule: Walk, target: Target):
    reader = Reader(problem)
    return [_stage(reader, schedule.span, *entry_writers(reader))]


def products(problem: ProductProblem, schedule: Walk, target: Target):
    """The gradient of each index's weight: the product of its row with its bag's gradient."""
    reader, lanes = Reader(problem.bags), target.lanes
    tables, grads, total = Elements(problem.table, lanes), Elements(problem.grad, lanes), reduce_lanes(add, lanes, 2)
    own_types = [~f32, tables.pointer, grads.pointer]

    @script
    def clear(position: i32, rows: i64, results: ~f32, weights: tables.pointer, grad: grads.pointer):
        results[position] = 0.0

    @script
    def add_product(
        slot: i32,
        table: i32,
        bag: i32,
        position: i32,
        share: f32,
        rows: i64,
        results: ~f32,
        weights: tables.pointer,
        grad: grads.pointer,
        parameters: reader.type,
    ):
        bags = Bags(*parameters)
        index, width = bags.index_at(position), bags.small("width", table)
        if is_row(index, bags.field("rows", table)):
            origin, piece = weights + bags.field("start", table), grad + bags.pooled_at(table, bag)
            coming = bags.index_at(smaller(position + _ROWS_AHEAD, cast(bags.positions, i32) - 1))
            row, later_row, sums = origin + index * width, origin + coming * width, register_tensor(vec, [2])
            sums[0], sums[1] = splat(0.0), splat(0.0)
            for way, column, count in chunks(width, lanes, ways=2):
                prefetch(later_row + column)
                sums[way] += tables.load(row + column, count) * grads.load(piece + column, count)
            results[position] += total(sums) * share

    return [_stage(reader, schedule.span, own_types, clear, add_product)]
