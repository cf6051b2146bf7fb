"""Dropout's decisions for a run of one row's keys. `attention/dropout.py` defines them."""

from hidet.ir.expr import Expr
from hidet.lang import i32, i64, register_tensor, u16

from _hpex_kernels.attention.cpu.rows import BATCH, HEAD, QUERY
from _hpex_kernels.attention.dropout import RUN_CALLS, RUN_KEYS
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.packing import if_reached, store_four_lanes
from _hpex_kernels.lib.cpu.philox import philox
from _hpex_kernels.lib.cpu.words import count_from, same_words, words
from _hpex_kernels.lib.script import script


def factors(bits: Expr, threshold: Expr, boost: Expr | float) -> Expr:
    """For a vector of keys: `boost` where they are kept, and 0 where they are dropped."""
    return if_reached(bits, threshold, boost)


class RandomBits:
    """`draw(bits, row, seed, start, first, end)` fills `bits[first:end]`, for a block that starts at key `start`.

    The block must start a run, and `bits` needs room for `size` numbers.
    """

    def __init__(self, block_keys: int, lanes: int):
        runs = lanes // RUN_CALLS
        self.size = block_keys + runs * RUN_KEYS

        @script
        def draw(bits: ~u16, row: ~i64, seed: i64, start: i32, first: i32, end: i32):
            state, first_run = register_tensor(words, [4]), first // RUN_KEYS
            for turn in range(ceil_div(end - first_run * RUN_KEYS, runs * RUN_KEYS)):
                run = first_run + turn * runs
                state[0], state[1] = count_from((start // RUN_KEYS + run) * RUN_CALLS), same_words(row[QUERY])
                state[2], state[3] = same_words(row[HEAD]), same_words(row[BATCH])
                philox(state, seed)
                for n, word in in_registers(runs, 4):  # a run's four calls are neighbouring lanes
                    store_four_lanes(bits + (run + n) * RUN_KEYS + 8 * word, state[word], n)

        self.draw = draw
