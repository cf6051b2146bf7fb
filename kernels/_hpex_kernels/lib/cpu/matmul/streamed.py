"""The product of a few rows, in which reading the right operand is the work. It is widened in registers, not staged."""

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import cast, f32, grid, i32, i64, meta, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.matmul.operands import Operand, Reader
from _hpex_kernels.lib.cpu.matmul.staging import stager, word_loader
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, Tiling
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.transpose import lane_summer
from _hpex_kernels.lib.cpu.vector import pin, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller

_TILE_ROWS = 4
_HEIGHTS = [(0, 1), (1, 2), (2, _TILE_ROWS)]  # each tile serves more rows than the first number, up to the second
_STAGED = 4096  # the words of the left operand that are kept in the first cache
_STAGED_PITCH = _STAGED + 144  # nine cache lines more, so that the rows' current lines share no set
_SHARED = 1024  # the words of a line that several strips take in turn
_BAND = 8  # the lines that are read side by side, when the sum runs across them


class _Along:
    """The sum runs along the right operand's lines, as in a linear layer, so each result is a dot product.

    Memory is fastest when a few long streams are read side by side. So a task's lines are cut into equal runs, and a
    tile takes one line from each.
    """

    def __init__(self, left: Operand, right: Operand, tiling: Tiling, target: Target):
        self._tiling = tiling
        self.words = Words("bfloat16" if left.dtype == right.dtype == "bfloat16" else "float32", target)
        self.right, self._load_words = Reader(right.dtype, target.lanes), word_loader(right, self.words)
        self._gain = Reader(left.dtype, target.lanes).gain * self.right.gain

    def stretch(self, rows: Expr) -> Expr:
        """In words. Longer ones would lose accuracy, and several strips' lines would leave the first cache."""
        return if_then_else(rows <= _TILE_ROWS, _STAGED, _SHARED)

    def _multiplier(self, rows: int, runs: int) -> Function:
        lanes = self.words.lanes
        together = min(lanes // 4, runs)

        @script
        def multiply(tile: vec[rows, runs], a: ~vec, b: self.right.pointer, step: i64):
            held = register_tensor(vec, [together, 2])
            for some in in_registers(runs // together):
                for j in in_registers(together):
                    self._load_words(~held[j, 0], b + (some * together + j) * step, step)
                for half, i in in_registers(2, rows):
                    factor = pin(a[i * (_STAGED_PITCH // lanes) + half])
                    for j in in_registers(together):
                        run = some * together + j
                        tile[i, run] = self.words.multiply_add(tile[i, run], factor, held[j, half])

        return multiply

    def _tile_adder(self, rows: int, runs: int) -> Function:
        reader, lanes, width = self.right, self.words.lanes, 2 * self.words.vector_items
        multiply, sum_each, prefetch_turn = self._multiplier(rows, runs), lane_summer(lanes), reader.prefetcher(width)

        @script
        def add_tile(
            sums: ~f32, pitch: i32, a: ~vec, b: reader.pointer, step: i64, apart: i32, terms: i32, lead: i64, pace: i32
        ):
            """Its lines are `apart`, and there is just one if that is 0. It prefetches `pace` items a turn."""
            tile, square = register_tensor(vec, [rows, runs]), register_tensor(vec, [lanes])
            whole, run_step = terms // width, apart * step
            for i, j in in_registers(rows, runs):
                tile[i, j] = splat(0.0)
            if terms > whole * width:
                padded = register_tensor(reader.item, [runs * width])
                reader.pad(padded, runs, width, b + whole * width, run_step, runs, terms - whole * width)
                multiply(tile, a + 2 * whole, padded, width)
            for k in range(whole):
                for j in in_registers(runs):
                    prefetch_turn(b + lead + k * pace + j * run_step)
                multiply(tile, a + 2 * k, b + k * width, run_step)
            for i in in_registers(lanes):
                square[i] = splat(0.0)
            for i, j in in_registers(rows, runs):
                square[j * rows + i] = tile[i, j]
            totals = sum_each(square) * self._gain
            total = cast(~totals, ~f32)
            for j, i in in_registers(runs, rows):
                if j == 0 or apart > 0:
                    sums[i * pitch + j * apart] += total[j * rows + i]

        return add_tile

    def _strips_adder(self, rows: int) -> Function:
        reader, lanes, width = self.right, self.words.lanes, 2 * self.words.vector_items
        runs = min(lanes // rows, self._tiling.streams)
        add_tile = self._tile_adder(rows, runs)

        @out_of_line
        @script
        def add_strips(
            sums: ~f32, pitch: i32, a: ~vec, b: reader.pointer, step: i64, strips: i32, columns: i32, terms: i32
        ):
            # Several strips share the prefetching of each run's next line.
            length, pace, share = columns // runs, width // strips, terms // strips
            lead = step if strips > 1 else i64(self._tiling.lead // reader.item.nbytes)
            for turn in range(length + columns % runs):
                line, apart = turn, length
                if turn >= length:
                    line, apart = turn + (runs - 1) * length, 0
                for strip in range(strips):
                    own = [sums + strip * rows * pitch + line, pitch, a + strip * (rows * _STAGED_PITCH // lanes)]
                    add_tile(*own, b + line * step, step, apart, terms, lead + strip * share, pace)

        return add_strips

    def stretch_adder(self) -> Function:
        lanes, adders = self.words.lanes, [(low, high, self._strips_adder(high)) for low, high in _HEIGHTS]

        @script
        def add_stretch(
            sums: ~vec, pitch: i32, a: ~vec, b: self.right.pointer, step: i64, rows: i32, columns: i32, terms: i32
        ):
            height = smaller(rows, i32(_TILE_ROWS))
            for low, high, add_strips in meta.each(adders):
                if low < height and height <= high:
                    add_strips(cast(sums, ~f32), pitch * lanes, a, b, step, ceil_div(rows, high), columns, terms)

        return add_stretch


class _Across:
    """The sum runs across the right operand's lines, so each row of results is a sum of multiples of them."""

    def __init__(self, left: Operand, right: Operand, target: Target):
        self.words, self.right = Words("float32", target), Reader(right.dtype, target.lanes)
        self._gain = Reader(left.dtype, target.lanes).gain * self.right.gain

    def stretch(self, rows: Expr) -> Expr:
        """In words."""
        return larger(_STAGED // rows // 512, i32(1)) * 512

    def _strip_adder(self, rows: int) -> Function:
        """Adds a band of lines, of which `terms` exist, to `count` columns of each row of sums."""
        reader, lanes = self.right, self.words.lanes
        pairs = min(4 // rows, GROUP // (2 * lanes))
        width = 2 * pairs * lanes
        prefetch_tile = reader.prefetcher(width)

        @out_of_line
        @script
        def add_strip(sums: ~vec, pitch: i32, a: ~f32, b: reader.pointer, step: i64, count: i32, terms: i32):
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
                            tile[i, 2 * j + half] += pair[half] * a[i * _STAGED_PITCH + k]
                for i, j in in_registers(rows, 2 * pairs):
                    sums[i * pitch + 2 * patch * pairs + j] += tile[i, j] * self._gain

        return add_strip

    def stretch_adder(self) -> Function:
        adders = [(low, high, self._strip_adder(high)) for low, high in _HEIGHTS]

        @script
        def add_stretch(
            sums: ~vec, pitch: i32, a: ~vec, b: self.right.pointer, step: i64, rows: i32, columns: i32, terms: i32
        ):
            for band in range(ceil_div(terms, _BAND)):
                for strip in range(ceil_div(rows, _TILE_ROWS)):
                    k, row = band * _BAND, strip * _TILE_ROWS
                    factors, height = cast(a, ~f32) + row * _STAGED_PITCH + k, smaller(rows - row, i32(_TILE_ROWS))
                    for low, high, add_strip in meta.each(adders):
                        if low < height and height <= high:
                            add_strip(sums + row * pitch, pitch, factors, b + k * step, step, columns, terms - k)

        return add_stretch


def streamed_adder(left: Operand, right: Operand, tiling: Tiling, target: Target) -> Function:
    """For `Product`. It may add to the rows of `sums` up to a multiple of 4.

    If the sum runs across the right operand's lines, it may also add to their columns up to a group.
    """
    way = _Along(left, right, tiling, target) if right.along else _Across(left, right, target)
    lefts, a_pitch, add_stretch = Reader(left.dtype, target.lanes), _STAGED_PITCH // target.lanes, way.stretch_adder()
    stage = stager(left, way.words, lambda i, j: i * a_pitch + j, transposes=False)

    @out_of_line
    @script
    def add_streamed(
        sums: ~vec,
        pitch: i32,
        a: lefts.pointer,
        a_step: i64,
        picks: ~i32,
        b: way.right.pointer,
        b_step: i64,
        rows: i32,
        columns: i32,
        depth: i64,
    ):
        staged = register_tensor(vec, [tiling.few_rows * a_pitch])
        stretch = way.stretch(rows) * way.words.items
        for spare in range(ceil_div(rows, _TILE_ROWS) * _TILE_ROWS - rows if rows > 2 else 0):
            for j in range(ceil_div(smaller(depth, cast(stretch, i64)), 2 * way.words.vector_items) * 2):
                staged[(rows + spare) * a_pitch + j] = splat(
                    0.0
                )  # what was on the stack might be subnormal, and so slow
        for part in range(ceil_div(depth, stretch)):
            first = cast(part, i64) * stretch
            terms = cast(smaller(depth - first, cast(stretch, i64)), i32)
            stage(staged, a + first, a_step, picks, rows, terms)
            add_stretch(sums, pitch, staged, right.at(b, b_step, 0, first), b_step, rows, columns, terms)

    return add_streamed
