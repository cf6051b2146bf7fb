"""The Hidet Script behind tiles on the CPU: the product, from `lib/`'s panels, and an exponential."""

import dataclasses
import math

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, grid, i32, i64, meta, register_tensor, u16, u32

from _hpex_kernels.kernel import Dtype, Target, ceil_div, panel_shape
from _hpex_kernels.lib.cpu.elements import CACHE_LINE
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.matmul.blocked import _add_product
from _hpex_kernels.lib.cpu.products import Panels, Words
from _hpex_kernels.lib.cpu.vector import pin, prefetch, splat, vec
from _hpex_kernels.lib.lanewise import from_bits, if_less, to_bits
from _hpex_kernels.lib.script import script
from hpex_hidet.script._hidet import scripted

_STRIP = 6
"""The rows whose sums stay in registers."""
_PANEL_VECTORS = {8: 2, 16: 4}
"""By lanes. With `_STRIP`, that fills three quarters of the registers."""


def padded_width(width: int, lanes: int) -> int:
    """A product writes whole panels."""
    return math.prod(panel_shape(width, _PANEL_VECTORS[lanes], lanes)) * lanes


def _words(target: Target, dtype: Dtype, is_paired: bool) -> Words:
    return Words(dtype, target if is_paired else dataclasses.replace(target, arch=target.arch.removesuffix("_bf16")))


@scripted
def stager(
    target: Target, dtype: Dtype, is_paired: bool, depth: int, columns: int, is_transposed: bool
) -> tuple[int, Function]:
    """The floats that a right operand's panels take, and `stage(panels, source, pitch)`."""
    words = _words(target, dtype, is_paired)
    panels = Panels(words, columns, _PANEL_VECTORS[target.lanes], words.vectors(depth) * words.vector_items)
    stage_lines = words.transposed_stager(depth, panels.vectors) if is_transposed else panels.stage
    counts = [columns] if is_transposed else [depth, words.items]

    @out_of_line
    @script
    def stage(staged: ~vec, source: words.elements.pointer, pitch: i64):
        stage_lines(staged, source, pitch, *counts)

    return panels.size * target.lanes, stage


@scripted
def multiplier(
    target: Target, is_paired: bool, sizes: tuple[int, int, int], is_transposed: bool, adds: bool
) -> Function:
    """`multiply(sums, left, pitch, panels)`. A strip of the left operand stays in the cache while each panel passes."""
    words, item = _words(target, "bfloat16" if is_paired else "float32", is_paired), u16 if is_paired else f32
    rows, depth, columns = sizes
    panels, vectors = panel_shape(columns, _PANEL_VECTORS[target.lanes], target.lanes)
    panel_size, sums_pitch = words.vectors(depth) * target.lanes * vectors, panels * vectors
    multiply_add = words.multiply_add if is_paired else _add_product
    line = CACHE_LINE // item.nbytes
    lines_per_panel = 0 if is_transposed else ceil_div(depth, line * panels)

    def element(left: Expr, pitch: Expr, row: Expr, term: Expr) -> Expr:
        return left + (term * pitch + row if is_transposed else row * pitch + term)

    def strip_adder(height: int) -> Function:
        @out_of_line
        @script
        def add_strip(sums: ~vec, left: ~item, pitch: i64, panel: ~vec):
            """Summing from zero keeps float32's error from growing with the turns of the user's loop."""
            tile, right = register_tensor(vec, [height, vectors]), register_tensor(vec, [vectors])
            for i, j in in_registers(height, vectors):
                tile[i, j] = splat(0.0)
            for word in grid(depth // words.items, attrs="u4"):
                for j in in_registers(vectors):
                    right[j] = pin(panel[word * vectors + j])
                for i in in_registers(height):
                    factor = splat(cast(element(left, pitch, i, word * words.items), ~f32)[0])
                    for j in in_registers(vectors):
                        tile[i, j] = multiply_add(tile[i, j], factor, right[j])
            for i, j in in_registers(height, vectors):
                if adds:
                    sums[i * sums_pitch + j] += tile[i, j]
                else:
                    sums[i * sums_pitch + j] = tile[i, j]

        return add_strip

    whole, left_over = divmod(rows, _STRIP)
    runs = [(0, whole, _STRIP), (whole * _STRIP, 1, left_over)]
    runs = [(first, count, strip_adder(height)) for first, count, height in runs if count and height]

    @script
    def multiply(sums: ~vec, left: ~item, pitch: i64, staged: ~vec):
        for first, count, add_strip in meta.each(runs):
            for strip, panel in grid(count, panels):
                top: i32 = first + strip * _STRIP
                for i, part in grid(_STRIP, lines_per_panel):  # this panel's share of the next strip
                    prefetch(element(left, pitch, top + _STRIP + i, (panel * lines_per_panel + part) * line))
                own_sums = sums + top * sums_pitch + panel * vectors
                add_strip(own_sums, element(left, pitch, top, 0), pitch, staged + panel * panel_size)

    return multiply


@scripted
def exponential(base: float) -> Function:
    """`base ** x`, within 3 units in the last place. Results below 2^-125 become 0.

    glibc's vector form leaves the vector for each -inf, and a masked softmax has many.
    """
    doubling = math.log(2, base)
    coarse = round(doubling * 512) / 512  # so that its multiples are exact
    lowest, highest, rounder = -126 * doubling, 128.25 * doubling, 1.5 * 2**23 + 126
    # Twice Taylor's series, as the scale is halved so that it cannot overflow before the result does.
    leading, *terms = [2 * math.log(base) ** power / math.factorial(power) for power in reversed(range(7))]

    @script
    def exp(x: f32) -> f32:
        clamped = if_less(highest, x, highest, if_less(x, lowest, lowest, x))
        rounded = clamped * (1 / doubling) + rounder  # whose low bits are the scale's exponent
        doublings = rounded - rounder
        rest = clamped - doublings * coarse - doublings * (doubling - coarse)
        power = f32(leading)
        for term in meta.each(terms):
            power = power * rest + term
        return power * from_bits(to_bits(rounded) << u32(23))

    return exp
