"""What both targets do at one place of four beams, and which places there are.

A beam has three axes, the innermost first, and all strides are in bytes. A place is read in every beam before it is
written in any, by one worker. So the moves need no temporary and no barrier.
"""

from collections.abc import Sequence

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64, meta, register_tensor, u8, u16, u32, u64

from _hpex_kernels.kv_cache.schedule import BEAMS
from _hpex_kernels.lib.script import larger, script, smaller

INTEGERS = {1: u8, 2: u16, 4: u32, 8: u64}

Sizes = meta.types([i64] * 3)
Steps = meta.types([i64] * 5)
"""The strides of a beam's axes, then from beam to beam, and from one batch entry to the next."""
Timeline = meta.types([i64] * 3)
"""Which of a beam's axes holds the positions, how far along it one position reaches, and how many there are."""

UNCHANGED, ALL_FROM_FIRST = 0b00_01_10_11, 0
"""Values of `parents`, which has two bits for each beam, beam 0's at the top."""


def parent_of(beam: Expr | int, parents: Expr) -> Expr:
    return parents >> 2 * (BEAMS - 1 - beam) & 3


def beam_mover(unit: DataType, count: int = 1) -> Function:
    """A function that gives each beam `count` units of its parent. What is in its place already is not touched."""

    @script
    def move_beams(target: ~u8, source: ~u8, target_gap: i64, source_gap: i64, parents: i32):
        values, moves = register_tensor(unit, [BEAMS, count]), register_tensor(i32, [BEAMS])
        for beam in meta.range(BEAMS):
            parent = source + parent_of(beam, parents) * source_gap
            moves[beam] = parent != target + beam * target_gap
            if moves[beam]:
                for i in meta.range(count):
                    values[beam, i] = cast(parent, ~unit)[i]
        for beam in meta.range(BEAMS):
            if moves[beam]:
                for i in meta.range(count):
                    cast(target + beam * target_gap, ~unit)[i] = values[beam, i]

    return move_beams


@script
def clamped(position: i64, lowest: i64, highest: i64) -> i64:
    return larger(lowest, smaller(position, highest))


def spans(start: Expr, end: Expr, parents: Expr, positions: Expr, in_place: bool) -> list[list[Expr]]:
    """Each range of positions to write, with its parents. A copy must also fill what lies around the given one."""
    if in_place:
        return [[start, end, parents]]
    return [[i64(0), start, i32(UNCHANGED)], [start, end, parents], [end, positions, i32(UNCHANGED)]]


def span_sizes(sizes: Sequence[Expr], timeline: Sequence[Expr], length: Expr) -> list[Expr]:
    return [if_then_else(timeline[0] == axis, length * timeline[1], size) for axis, size in enumerate(sizes)]


def span_start(entry: Expr, position: Expr, timeline: Sequence[Expr], steps: Sequence[Expr]) -> Expr:
    stride = if_then_else(timeline[0] == 0, steps[0], if_then_else(timeline[0] == 1, steps[1], steps[2]))
    return entry * steps[4] + position * timeline[1] * stride
