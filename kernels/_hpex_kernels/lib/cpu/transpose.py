"""Moving values between the lanes of several vectors."""

from hidet.ir.func import Function
from hidet.lang import i32, meta

from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import primitive, script

# Seen as blocks of `c` lanes, these two transpose each 2 x 2 group of blocks of the vectors `a` and `b`.
_first_blocks = primitive(
    "first_blocks", [vec, vec, i32], vec, "__builtin_shuffle(a, b, LANE & c ? (LANE ^ c) + LANES : LANE)"
)
_second_blocks = primitive(
    "second_blocks", [vec, vec, i32], vec, "__builtin_shuffle(a, b, LANE & c ? LANE + LANES : LANE ^ c)"
)


def _distances(lanes: int) -> list[int]:
    return [lanes >> level for level in range(1, lanes.bit_length())]


def transposer(lanes: int) -> Function:
    """A function that transposes a square of `lanes` vectors in place."""
    exchanges = [(i, distance) for distance in _distances(lanes) for i in range(lanes) if not i & distance]

    @script
    def transpose(square: ~vec):
        for i, distance in meta.each(exchanges):
            upper, lower = square[i], square[i + distance]
            square[i], square[i + distance] = (
                _first_blocks(upper, lower, distance),
                _second_blocks(upper, lower, distance),
            )

    return transpose


def lane_summer(lanes: int) -> Function:
    """A function of `lanes` vectors, which it overwrites. Lane i of its result is the sum of vector i."""
    folds = [(i, distance) for distance in _distances(lanes) for i in range(distance)]

    @script
    def sum_each(square: ~vec) -> vec:
        for i, distance in meta.each(folds):
            upper, lower = square[i], square[i + distance]
            square[i] = _first_blocks(upper, lower, distance) + _second_blocks(upper, lower, distance)
        return square[0]

    return sum_each
