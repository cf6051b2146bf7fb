"""Copying and comparing integers a vector at a time."""

from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import boolean, cast, i32, i64, u32, void, void_p

from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.words import same_words, words
from _hpex_kernels.lib.script import primitive, script
from _hpex_kernels.sparse.maths import INDEX

BURST = 16
"""The items that are moved before asking whether a segment has more."""

load = primitive("load_items", [void_p], words, "*(words *)a")
store = primitive("store_items", [void_p, words], void, "(void)(*(words *)a = b)")
_word_of = primitive("word_of", [words, i32], u32, "a[b]")


def _operations(name: str) -> tuple:
    vector = f"({name}_t __attribute__((vector_size(sizeof(words)))))"
    numbers = "(words)LANE" if name == "int32" else "((words)LANE / 2 & (words)(LANE % 2 == 0))"
    return (
        primitive(f"same_{name}", [i64], words, f"(words)({vector}words{{}} + ({name}_t)a)"),
        primitive(f"rising_{name}", [i64], words, f"(words)({vector}{numbers} + ({name}_t)a)"),
        primitive(f"exceeds_{name}", [words, words], words, f"(words)({vector}a > {vector}b)"),
    )


_OPERATIONS = {name: _operations(name) for name in INDEX}


class Integers:
    """A `words` vector as `count` signed integers. `same(x)` fills one, and `rising(x)` counts up from x.

    `all_between(items, count, least, most)` and `never_decrease(items, steps)` check runs of memory.
    """

    def __init__(self, name: str, lanes: int):
        item, (same, self.rising, exceeds) = INDEX[name], _OPERATIONS[name]
        self.count = width = 4 * lanes // item.nbytes

        @script
        def is_clear(faults: words) -> boolean:
            merged = u32(0)
            for lane in in_registers(lanes):
                merged = merged | _word_of(faults, lane)
            return merged == 0

        @script
        def all_between(items: ~item, count: i32, least: item, most: item) -> boolean:
            faults = same_words(0)
            for vector in range(count // width):
                values = load(items + vector * width)
                faults = faults | exceeds(same(least), values) | exceeds(values, same(most))
            for i in range(count % width):
                if not least <= items[count - 1 - i] <= most:
                    return False
            return is_clear(faults)

        @script
        def never_decrease(items: ~item, steps: i32) -> boolean:
            faults = same_words(0)
            for vector in range(steps // width):
                faults = faults | exceeds(load(items + vector * width), load(items + vector * width + 1))
            for i in range(steps % width):
                if items[steps - 1 - i] > items[steps - i]:
                    return False
            return is_clear(faults)

        self.all_between, self.never_decrease = all_between, never_decrease


def copier(item: DataType, lanes: int) -> Function:
    width = 4 * lanes // item.nbytes

    @script
    def copy(target: ~item, source: ~item, count: i32):
        if count >= width:
            for vector in range((count - 1) // width):
                store(target + vector * width, load(source + vector * width))
            store(target + (count - width), load(source + (count - width)))
        else:
            for i in range(count):
                target[i] = source[i]

    return copy


def burst_copier(item: DataType, lanes: int) -> Function:
    """Copies in whole bursts where there is `room`, so that short segments all take the same branches.

    What it writes past `count` is the next segment's to overwrite.
    """
    width, copy = 4 * lanes // item.nbytes, copier(item, lanes)
    burst = max(BURST, width)
    vectors = burst // width

    @script
    def copy_in_bursts(target: ~item, source: ~item, count: i32, room: i32):
        if count + burst <= room:
            for turn in range(cast(cast(count + burst - 1, u32) // u32(burst), i32)):
                for vector in in_registers(vectors):
                    store(target + (turn * burst + vector * width), load(source + (turn * burst + vector * width)))
        else:
            copy(target, source, count)

    return copy_in_bursts
