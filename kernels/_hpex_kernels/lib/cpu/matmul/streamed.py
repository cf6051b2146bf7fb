"""The product of a few rows, in which reading the right operand is the work. It is widened in registers, not staged."""

from hidet.ir.func import Function
from hidet.lang import cast, f32, grid, i32, i64, meta, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.matmul.operands import Operand, Reader
from _hpex_kernels.lib.cpu.matmul.staging import stager
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, Tiling
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.transpose import lane_summer
from _hpex_kernels.lib.cpu.vector import pin, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller

_TILE_ROWS = 4
_HEIGHTS = [(0, 1), (1, 2), (2, _TILE_ROWS)]  # each tile serves more rows than the first number, up to the second
_STAGED = 4096  # the values of the left operand that are kept in the first cache
_BAND = 8  # the lines that are read side by side, when the sum runs across them


def _along_adder(reader: Reader, lanes: int, rows: int, gain: float) -> Function:
    """Adds dot products to one vector of each row of sums, for `count` lines."""
    lines, width, sum_each = min(8 // rows, 4), 2 * lanes, lane_summer(lanes)
    prefetch_pair = reader.prefetcher(width)

    @script
    def multiply(tile: vec[rows, lines], a: ~f32, a_pitch: i32, b: reader.pointer, step: i64):
        held = register_tensor(vec, [2, 2])
        for j in in_registers(lines // 2):
            reader.load_pair(~held[0, 0], b + 2 * j * step)
            reader.load_pair(~held[1, 0], b + (2 * j + 1) * step)
            for half, i in in_registers(2, rows):
                factor = pin(cast(a, ~vec)[i * a_pitch + half])
                tile[i, 2 * j] += factor * held[0, half]
                tile[i, 2 * j + 1] += factor * held[1, half]

    @out_of_line
    @script
    def add_along(sums: ~vec, pitch: i32, a: ~f32, a_pitch: i32, b: reader.pointer, step: i64, count: i32, terms: i32):
        unsummed, padded = register_tensor(vec, [rows, lanes]), register_tensor(reader.item, [lines * width])
        for band in range(lanes // lines):
            start, lines_left = b + band * lines * step, count - band * lines
            tile, whole = register_tensor(vec, [rows, lines]), terms // width if lines_left >= lines else 0
            for i, j in in_registers(rows, lines):
                tile[i, j] = splat(0.0)
            for k in range(whole):
                for j in in_registers(lines):
                    prefetch_pair(start + (lanes + j) * step + k * width)
                multiply(tile, a + k * width, a_pitch, start + k * width, step)
            for extra in range(ceil_div(terms, width) - whole if lines_left > 0 else 0):
                term = (whole + extra) * width
                reader.pad(padded, lines, width, start + term, step, lines_left, terms - term)
                multiply(tile, a + term, a_pitch, padded, width)
            for i, j in in_registers(rows, lines):
                unsummed[i, band * lines + j] = tile[i, j]
        for i in range(rows):
            sums[i * pitch] += sum_each(~unsummed[i, 0]) * gain

    return add_along


def _across_adder(reader: Reader, lanes: int, rows: int, gain: float) -> Function:
    """Adds multiples of a band of lines, of which `terms` exist, to `count` columns of each row of sums."""
    pairs = min(4 // rows, GROUP // (2 * lanes))
    width = 2 * pairs * lanes
    prefetch_tile = reader.prefetcher(width)

    @out_of_line
    @script
    def add_across(sums: ~vec, pitch: i32, a: ~f32, a_pitch: i32, b: reader.pointer, step: i64, count: i32, terms: i32):
        padded, pair = register_tensor(reader.item, [_BAND * width]), register_tensor(vec, [2])
        for patch in range(ceil_div(count, width)):
            start, start_step = b + patch * width, step
            if terms < _BAND or count - patch * width < width:
                reader.pad(padded, _BAND, width, start, step, terms, count - patch * width)
                start, start_step = ~padded[0], cast(width, i64)
            tile = register_tensor(vec, [rows, 2 * pairs])
            for i, j in in_registers(rows, 2 * pairs):
                tile[i, j] = splat(0.0)
            for k in grid(_BAND, attrs="u2"):
                prefetch_tile(start + (k + _BAND) * start_step)
                for j in in_registers(pairs):
                    reader.load_pair(pair, start + k * start_step + 2 * j * lanes)
                    for i, half in in_registers(rows, 2):
                        tile[i, 2 * j + half] += pair[half] * a[i * a_pitch * lanes + k]
            for i, j in in_registers(rows, 2 * pairs):
                sums[i * pitch + 2 * patch * pairs + j] += tile[i, j] * gain

    return add_across


def streamed_adder(left: Operand, right: Operand, tiling: Tiling, target: Target) -> Function:
    """For `Product`. It may add to the rows of `sums` up to a multiple of 4, and to its columns up to a group."""
    lanes, lefts, rights = target.lanes, Reader(left.dtype, target.lanes), Reader(right.dtype, target.lanes)
    adder = _along_adder if right.along else _across_adder
    adders = [(low, high, adder(rights, lanes, high, lefts.gain * rights.gain)) for low, high in _HEIGHTS]
    a_pitch = (_STAGED + 144) // lanes  # nine cache lines more, so that the rows' current lines share no set
    stage = stager(left, Words("float32", target), lambda i, j: i * a_pitch + j, transposes=False, line_unit=2)

    @script
    def add_tiles(sums: ~vec, pitch: i32, a: ~f32, b: rights.pointer, step: i64, rows: i32, count: i32, terms: i32):
        for strip in range(ceil_div(rows, _TILE_ROWS)):
            row, height = strip * _TILE_ROWS, smaller(rows - strip * _TILE_ROWS, i32(_TILE_ROWS))
            factors = a + row * a_pitch * lanes
            for low, high, add_tile in meta.each(adders):
                if low < height and height <= high:
                    add_tile(sums + row * pitch, pitch, factors, a_pitch, b, step, count, terms)

    @out_of_line
    @script
    def add_streamed(
        sums: ~vec,
        pitch: i32,
        a: lefts.pointer,
        a_step: i64,
        picks: ~i32,
        b: rights.pointer,
        b_step: i64,
        rows: i32,
        columns: i32,
        depth: i64,
    ):
        staged = register_tensor(vec, [tiling.few_rows * a_pitch])
        stretch = larger(_STAGED // rows // 512, i32(1)) * 512
        for part in range(ceil_div(depth, stretch)):
            first, factors = cast(part, i64) * stretch, cast(staged, ~f32)
            terms = cast(smaller(depth - first, cast(stretch, i64)), i32)
            stage(staged, a + first, a_step, picks, rows, terms)
            if right.along:
                for j in range(ceil_div(columns, lanes)):
                    lines = b + j * lanes * b_step + first
                    add_tiles(sums + j, pitch, factors, lines, b_step, rows, columns - j * lanes, terms)
            else:
                for band in range(ceil_div(terms, _BAND)):
                    k = band * _BAND
                    add_tiles(sums, pitch, factors + k, b + (first + k) * b_step, b_step, rows, columns, terms - k)

    return add_streamed
