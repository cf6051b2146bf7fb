"""Copying a block of an operand into the cache as words, in the order in which the register tiles read them."""

from collections.abc import Callable

from hidet.ir.expr import Cast, Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, register_tensor, u16

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.matmul.operands import Operand, Reader
from _hpex_kernels.lib.cpu.products import Words, pair_up
from _hpex_kernels.lib.cpu.transpose import transposer
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import primitive, script

NO_PICKS = Cast(i64(0), ~i32)

_pair_neighbours = primitive(
    "pair_neighbours",
    [vec, vec],
    vec,
    "(vec)__builtin_shuffle((wide_halves)a, (wide_halves)b, wide_halves{" + ", ".join(map(str, range(1, 64, 2))) + "})",
)

_weave = primitive(
    "weave_lines",
    [vec, vec, i32],
    vec,
    "(vec)__builtin_shuffle((wide_halves)a, (wide_halves)b, wide_halves{"
    + ", ".join(str(i // 2 + i % 2 * 32) for i in range(32))
    + "} + (uint16_t)(16 * c))",
)
"""`weave(first, second, half)` pairs each item in that half of 32 with the one below it."""


def _stored_word_loader(along: bool) -> Function:
    """For bfloat16 that is multiplied as it is."""

    @script
    def load_words(pair: ~vec, source: ~u16, step: i64):
        line, next_line = cast(source, ~vec), cast(source + step, ~vec)
        if along:
            pair[0], pair[1] = line[0], line[1]
        else:
            pair[0], pair[1] = _weave(line[0], next_line[0], 0), _weave(line[0], next_line[0], 1)

    return load_words


def word_loader(operand: Operand, words: Words) -> Function:
    """`load(pair, source, step)` gives two vectors of words. Each word's items are neighbours in the sum."""
    if words.paired and operand.dtype == "bfloat16":
        return _stored_word_loader(operand.along)
    reader, lanes = Reader(operand.dtype, words.lanes), words.lanes

    @script
    def load_words(pair: ~vec, source: reader.pointer, step: i64):
        reader.load_pair(pair, source)
        if words.paired:
            more = register_tensor(vec, [2])
            if operand.along:
                reader.load_pair(more, source + 2 * lanes)
                pair[0], pair[1] = _pair_neighbours(pair[0], pair[1]), _pair_neighbours(more[0], more[1])
            else:
                reader.load_pair(more, source + step)
                pair[0], pair[1] = pair_up(pair[0], more[0]), pair_up(pair[1], more[1])

    return load_words


def stager(
    operand: Operand,
    words: Words,
    place: Callable[[Expr, Expr], Expr],
    transposes: bool,
    line_unit: int = 1,
    item_unit: int = 1,
) -> Function:
    """`stage(staged, source, step, picks, lines, count)` copies `count` items of `lines` lines, a patch at a time.

    Vector j of staged row i goes to `staged[place(i, j)]`. Zeros follow up to the units, and to a whole patch.
    Unless `picks` is null, line i is number `picks[i]` of the source. That takes patches of one line.
    """
    lanes, reader, load_words = words.lanes, Reader(operand.dtype, words.lanes), word_loader(operand, words)
    word_lines, word_items = (1, words.items) if operand.along else (words.items, 1)
    pairs = lanes if transposes else 1
    height, width = pairs * word_lines, 2 * lanes * word_items
    transpose = transposer(lanes)

    @script
    def stage_patch(staged: ~vec, band: i32, patch: i32, source: reader.pointer, step: i64):
        pair = register_tensor(vec, [2])
        if transposes:
            square = register_tensor(vec, [lanes])
            corner, row_step = staged + place(patch * 2 * lanes, band), place(1, 0)
            for half in in_registers(2):
                for i in in_registers(lanes):
                    load_words(pair, source + i * word_lines * step, step)
                    square[i] = pair[half]
                transpose(square)
                for i in in_registers(lanes):
                    corner[(half * lanes + i) * row_step] = square[i]
        else:
            load_words(pair, source, step)
            corner = staged + place(band, patch * 2)
            corner[0], corner[1] = pair[0], pair[1]

    @out_of_line
    @script
    def stage(staged: ~vec, source: reader.pointer, step: i64, picks: ~i32, lines: i32, count: i32):
        padded = register_tensor(reader.item, [height * width])
        patches = ceil_div(ceil_div(count, item_unit) * item_unit, width)
        for band in range(ceil_div(ceil_div(lines, line_unit) * line_unit, height)):
            line, lines_left = band * height, lines - band * height
            if height == 1 and lines_left > 0 and cast(picks, i64) != 0:
                line = picks[band]
            for patch in range(patches):
                start, start_step = source + line * step + patch * width, step
                if lines_left < height or count - patch * width < width:
                    reader.pad(padded, height, width, start, step, lines_left, count - patch * width)
                    start, start_step = ~padded[0], cast(width, i64)
                stage_patch(staged, band, patch, start, start_step)

    return stage
