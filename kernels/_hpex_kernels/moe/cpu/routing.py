"""A counting sort of the pairs by expert. It is a pass over integers, so one thread does it."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, u64

from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.script import script
from _hpex_kernels.moe.cpu_schedule import STRIP_FIELDS

EXPERT, FIRST_SLOT, COUNT = range(STRIP_FIELDS)
NO_SLOT = -1


def part_of_routes(name: str, routes: Expr, pairs: Expr) -> Expr:
    """The `routes` scratch holds each pair's slot, each slot's token, each slot's pair, and then the strips."""
    return routes + ["slots", "sources", "order", "strips"].index(name) * cast(pairs, i64)


@script
def _sort(routes: ~i32, ends: ~i32, ids: ~i64, pairs: i32, top_k: i32, experts: i64, first_expert: i64):
    slots, sources, order = routes, part_of_routes("sources", routes, pairs), part_of_routes("order", routes, pairs)
    for expert in range(experts):
        ends[expert] = 0
    for pair in range(pairs):
        index = cast(ids[pair], u64) - cast(first_expert, u64)  # unsigned, so that any id may wrap round
        slots[pair] = NO_SLOT
        if index < cast(experts, u64):
            slots[pair] = cast(index, i32)
            ends[index] += 1
    start = 0
    for expert in range(experts):
        count = ends[expert]
        ends[expert] = start
        start += count
    for pair in range(pairs):
        chosen = slots[pair]
        if chosen != NO_SLOT:
            slot = ends[chosen]
            slots[pair], sources[slot], order[slot] = slot, pair // top_k, pair
            ends[chosen] += 1


@script
def _insert(strips: ~i32, count: i32, expert: i32, first_slot: i32, rows: i32):
    """Keeps the longest strips first. The threads then finish on short tasks, and so at nearly the same time."""
    at = count * STRIP_FIELDS
    while at > 0 and 4 * strips[at - STRIP_FIELDS + COUNT] < 3 * rows:
        for field in range(STRIP_FIELDS):
            strips[at + field] = strips[at - STRIP_FIELDS + field]
        at -= STRIP_FIELDS
    strips[at + EXPERT], strips[at + FIRST_SLOT], strips[at + COUNT] = expert, first_slot, rows


def router(product: Product) -> Function:
    """`route(routes, ends, ...)` fills the scratch, finds where each expert's slots end, and counts the strips.

    An expert's slots are consecutive, and in the order of its pairs.
    """

    @script
    def route(routes: ~i32, ends: ~i32, ids: ~i64, pairs: i32, top_k: i32, experts: i64, first_expert: i64) -> i32:
        strips = part_of_routes("strips", routes, pairs)
        _sort(routes, ends, ids, pairs, top_k, experts, first_expert)
        count, slot = 0, 0
        for expert in range(experts):
            while slot < ends[expert]:
                rows = product.task_rows(ends[expert] - slot, 1)
                _insert(strips, count, expert, slot, rows)
                count, slot = count + 1, slot + rows
        return count

    return route
