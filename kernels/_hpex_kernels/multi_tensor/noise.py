"""Random bits for stochastic rounding: a hash of the step, the row and the element.

Having no state, they are the same after a checkpoint is loaded, and on every rank that holds a copy of a parameter.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64, u32

from _hpex_kernels.lib.script import script

_MULTIPLIERS = u32(0x85EBCA6B), u32(0xC2B2AE35)


def scrambler(word: DataType) -> Function:
    """MurmurHash3's finalizer, in which every bit of the input reaches every bit of the output."""

    @script
    def scramble(x: word) -> word:
        x = (x ^ x >> u32(16)) * _MULTIPLIERS[0]
        x = (x ^ x >> u32(13)) * _MULTIPLIERS[1]
        return x ^ x >> u32(16)

    return scramble


_scramble = scrambler(u32)


@script
def first_counter(steps_done: ~i32, number: i64, start: i64) -> u32:
    """What is scrambled for a chunk's first element. Each further element adds one."""
    return _scramble(_scramble(cast(steps_done[0] + 1, u32)) + cast(number, u32)) + cast(start, u32)


def share_of_column(noise: Expr, column: int) -> Expr:
    """Rounding heeds the high bits, so neighbouring columns can have one half of the word each."""
    return noise << u32(16) if column % 2 else noise
