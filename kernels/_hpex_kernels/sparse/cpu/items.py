"""Integers, a vector at a time."""

from hidet.lang import boolean, i32, i64, u32

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.integers import ARITHMETIC
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.words import load_words, same_words, word_of, words
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.sparse.maths import INDEX, saturated

BURST = 16
"""The items that are moved before asking whether a segment has more."""
_SHORT, _RUN = 1 << 20, 1 << 12


class Integers:
    """A `words` vector as `count` signed integers. `rising(x)` counts up from x, and `plus(v, x)` adds x to each.

    `all_between(items, count, least, most)` and `never_decrease(items, steps)` check runs of memory, and
    `sum_of(items, count)` adds the lengths in one, each saturated.
    """

    def __init__(self, name: str, lanes: int):
        item, (same, self.rising, self.plus, exceeds) = INDEX[name], ARITHMETIC[name]
        self.count = width = 4 * lanes // item.nbytes

        @script
        def is_clear(faults: words) -> boolean:
            merged = u32(0)
            for lane in in_registers(lanes):
                merged = merged | word_of(faults, lane)
            return merged == 0

        @script
        def all_between(items: ~item, count: i32, least: item, most: item) -> boolean:
            faults = same_words(0)
            for vector in range(count // width):
                values = load_words(items + vector * width)
                faults = faults | exceeds(same(least), values) | exceeds(values, same(most))
            for i in range(count % width):
                if not least <= items[count - 1 - i] <= most:
                    return False
            return is_clear(faults)

        @script
        def never_decrease(items: ~item, steps: i32) -> boolean:
            faults = same_words(0)
            for vector in range(steps // width):
                faults = faults | exceeds(load_words(items + vector * width), load_words(items + vector * width + 1))
            for i in range(steps % width):
                if items[steps - 1 - i] > items[steps - i]:
                    return False
            return is_clear(faults)

        @script
        def plain_sum(items: ~item, count: i32) -> i64:
            total = i64(0)
            for i in range(count):
                total += saturated(items[i])
            return total

        @script
        def short_sum(items: ~item, count: i32) -> i64:
            """Small lengths can be added as words, as no lane overflows."""
            sums, bits = same_words(0), same_words(0)
            for vector in range(count // width):
                sums, bits = sums + load_words(items + vector * width), bits | load_words(items + vector * width)
            if not is_clear(bits & same(-_SHORT)):
                return plain_sum(items, count)
            total = plain_sum(items + count // width * width, count % width)
            for lane in in_registers(lanes):
                total += word_of(sums, lane)
            return total

        @script
        def sum_of(items: ~item, count: i32) -> i64:
            if count < 4 * width:
                return plain_sum(items, count)
            total = i64(0)
            for run in range(ceil_div(count, _RUN)):
                total += short_sum(items + run * _RUN, smaller(count - run * _RUN, i32(_RUN)))
            return total

        self.all_between, self.never_decrease, self.sum_of = all_between, never_decrease, sum_of
