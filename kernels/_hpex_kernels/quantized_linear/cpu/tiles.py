"""A task's panels times its digits. A lane is one output, so each group is summed exactly in integers and then scaled.

The panels are cut into equal runs, since memory is fastest when a few long streams are read side by side.
"""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor, u16, u32

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import CACHE_LINE, Elements
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.vector import prefetch, splat, vec
from _hpex_kernels.lib.cpu.words import same_words, words
from _hpex_kernels.lib.script import primitive, script, smaller
from _hpex_kernels.quantized_linear.cpu.digits import OFFSET, WORTH
from _hpex_kernels.quantized_linear.cpu_schedule import DIGITS, RECORD
from _hpex_kernels.quantized_linear.problem import PANEL, Problem

_SCALES_LEAD = 12  # the blocks by which the scales are prefetched before their codes

_opaque = primitive("opaque_words", [~u32], ~u32, '({ asm("" : "+r"(a)); a; })')
"""Hides how a pointer was made. Otherwise g++ keeps a register for every address in the loop, and spills them."""
_load_once = primitive("load_words_once", [~u32], words, "(words)in_register(*(vec *)a)")
_code_pairs = primitive(
    "code_pairs",
    [words, i32, i32],
    words,
    "(words)((wide_halves)a >> b) & (b + c < 16 ? ((1u << c) - 1) * 0x10001 : ~0u)",
)
"""`code_pairs(codes, shift, bits)`."""
_add_products = primitive(
    "add_digit_products",
    [words, words, words],
    words,
    "(words)in_register((vec)(a + vpmaddwd(b, c)))",  # or g++ would regroup the sums, and spill them
    avx512_bf16="vpdpwssd(a, b, c)",
)
_as_floats = primitive("signed_as_floats", [words], vec, "__builtin_convertvector((integers)a, vec)")


class Tile:
    """So many lines, by one panel of each run."""

    def __init__(self, problem: Problem, lanes: int, lines: int, runs: int):
        self.problem, self.lanes, self.lines, self.runs = problem, lanes, lines, runs
        self.parts = PANEL // lanes
        self.vectors, self.block_words = runs * self.parts, problem.bits * PANEL

    def word_adder(self) -> Function:
        """Takes one word of each output's codes."""
        bits, lines, vectors = self.problem.bits, self.lines, self.vectors

        @script
        def add_word(sums: words[lines, vectors], digits: ~u32, stored: ~words):
            weights = register_tensor(words, [vectors])
            for pair in in_registers(16 // bits):
                for j in in_registers(vectors):
                    weights[j] = _code_pairs(stored[j], pair * bits, bits)
                for i in in_registers(lines):
                    factors = same_words(digits[i * RECORD + pair])
                    for j in in_registers(vectors):
                        sums[i, j] = _add_products(sums[i, j], factors, weights[j])

        return add_word

    def group_adder(self) -> Function:
        """`blocks` has the number of each run's block. The one that is `ahead` of it is prefetched."""
        bits, lanes, lines, parts, vectors = self.problem.bits, self.lanes, self.lines, self.parts, self.vectors
        add_word, scale_items = self.word_adder(), Elements("bfloat16", lanes)

        @script
        def add_group(totals: vec[lines, vectors], records: ~u32, codes: ~u32, scales: ~u16, blocks: ~i64, ahead: i64):
            sums, stored = register_tensor(words, [lines, vectors]), register_tensor(words, [vectors])
            for i, j in in_registers(lines, vectors):
                sums[i, j] = same_words(records[i * RECORD + OFFSET])
            for word in range(bits):
                near = _opaque(codes + word * PANEL)
                far = _opaque(near + ahead * self.block_words)
                for run in in_registers(self.runs):
                    prefetch(far + blocks[run] * self.block_words)
                for run, part in in_registers(self.runs, parts):
                    stored[run * parts + part] = _load_once(near + blocks[run] * self.block_words + part * lanes)
                add_word(sums, records + word * (16 // bits), stored)
            worths = cast(records, ~f32)
            for run in in_registers(self.runs):
                prefetch(scales + (ahead + _SCALES_LEAD) * PANEL + blocks[run] * PANEL)
            for run, part in in_registers(self.runs, parts):
                scale, j = scale_items.load(scales + blocks[run] * PANEL + part * lanes, lanes), run * parts + part
                for i in in_registers(lines):
                    totals[i, j] += _as_floats(sums[i, j]) * scale * worths[i * RECORD + WORTH]

        return add_group

    def storer(self) -> Function:
        digits, lanes, items = DIGITS[self.problem.dtype], self.lanes, Elements(self.problem.dtype, self.lanes)

        @out_of_line
        @script
        def store(out: items.pointer, bias: items.pointer, totals: ~vec, panels: ~i32, rows: i32, columns: i64):
            for row in range(smaller(rows, i32(self.lines // digits))):
                for j in range(self.vectors):
                    column = panels[j // self.parts] * PANEL + j % self.parts * lanes
                    values, count = totals[row * digits * self.vectors + j], cast(columns - column, i32)
                    if digits == 2:
                        values += totals[(row * digits + 1) * self.vectors + j]
                    if self.problem.has_bias:
                        values += items.load(bias + column, count)
                    items.store(out + row * columns + column, values, count)

        return store

    def primer(self, lead: int) -> Function:
        """Starts each run's streams, so that they fill while the rows are rounded."""

        @script
        def prime(codes: ~u32, scales: ~u16, first: i32, count: i32, groups: i64):
            for run in range(self.runs):
                block = (first + smaller(run * ceil_div(count, self.runs), count - 1)) * groups
                for line in range(_SCALES_LEAD * 2 * PANEL // CACHE_LINE):
                    prefetch(scales + block * PANEL + line * (CACHE_LINE // 2))
                for line in range(lead // CACHE_LINE):
                    prefetch(codes + block * self.block_words + line * (CACHE_LINE // 4))

        return prime

    def task_runner(self, lead: int) -> Function:
        lines, runs, items = self.lines, self.runs, Elements(self.problem.dtype, self.lanes)
        strip_rows, blocks_ahead = lines // DIGITS[self.problem.dtype], lead // (4 * self.block_words)
        add_group, store = self.group_adder(), self.storer()

        @out_of_line
        @script
        def multiply(
            out: items.pointer,
            bias: items.pointer,
            records: ~u32,
            codes: ~u32,
            scales: ~u16,
            rows: i32,
            first: i32,
            count: i32,
            columns: i64,
            groups: i64,
        ):
            strips, length = ceil_div(rows, strip_rows), ceil_div(count, runs)
            panels, blocks = register_tensor(i32, [runs]), register_tensor(i64, [runs])
            totals, kept = register_tensor(vec, [lines, self.vectors]), register_tensor(vec, [lines * self.vectors])
            # Several strips share the prefetching of each run's next panel, in 65536ths of a block.
            pace, start = 65536 // strips, (groups if strips > 1 else i64(blocks_ahead)) * 65536
            for turn in range(length):
                for run in in_registers(runs):  # a run that is past the end repeats the last panel
                    panels[run] = first + smaller(turn + run * length, count - 1)
                    blocks[run] = panels[run] * groups
                fetched = start
                for strip in range(strips):
                    for i, j in in_registers(lines, self.vectors):
                        totals[i, j] = splat(0.0)
                    for step in range(groups):
                        group = cast(step, i64)
                        own = [records + (strip * groups + group) * (lines * RECORD), codes + group * self.block_words]
                        add_group(totals, *own, scales + group * PANEL, blocks, (fetched >> 16) - group)
                        fetched += pace
                    for i, j in in_registers(lines, self.vectors):
                        kept[i * self.vectors + j] = totals[i, j]
                    top = strip * strip_rows
                    store(out + top * columns, bias, kept, panels, rows - top, columns)

        return multiply
