"""A block's tiles of a matrix product. The producer sends both operands down one pipe, a stage of depth at a time.

The pipe runs on from tile to tile, so a tile's first stages arrive while the consumers finish the one before.

Two consumers are staggered within the tile that they share. Were each to take tiles of its own, they would share no
operand, and read a third to two thirds more from L2.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, grid, i32, i64, register_tensor, u8, u32

from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.hopper.matrix_copy import MatrixCopy
from _hpex_kernels.lib.cuda.hopper.pipe import Pipe
from _hpex_kernels.lib.cuda.hopper.products import (
    WARP_ROWS,
    Matrix,
    await_earlier_products,
    await_products,
    commit,
    fence,
    pinner,
    product,
)
from _hpex_kernels.lib.cuda.hopper.roles import FREE_BARRIER, wait_at_barrier
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.hopper_tiling import LINE_BYTES, HopperTiling
from _hpex_kernels.lib.launch import PROCESSORS, TensorMap
from _hpex_kernels.lib.script import larger, script, smaller, unrolled
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS, WARPGROUP

_SUM_REGISTERS = 192  # of a consumer's thread


class Source:
    """An operand's way into a stage. Its lines, which are A's rows or B's columns, each have the product's depth.

    `load` brings one of so many equal `parts` of the lines. In the stage, they lie one after another.
    """

    def __init__(self, operand: Operand, lines: int, parts: int = 1):
        self.operand, self._order = operand, 1 if operand.along_depth else -1
        terms = LINE_BYTES // ITEM_BYTES[operand.dtype]
        self.tile, part = (SharedTile(operand.dtype, *(n, terms)[:: self._order]) for n in (lines, lines // parts))
        self.matrix, self._copy = Matrix(self.tile, transposed=not operand.along_depth), MatrixCopy(part)

        @script
        def load(start: i32, tensor_map: ~u8, barrier: u32, distance: i64, line: i32, term: i32):
            if operand.along_depth:
                self._copy.load(start, tensor_map, barrier, distance, line, term)
            else:
                self._copy.load(start, tensor_map, barrier, distance, term, line)

        self.load = load

    def map_of(self, anchor: Expr, lines: Expr, depth: Expr, stride: Expr) -> TensorMap:
        return self._copy.map_of(anchor, *(lines, depth)[:: self._order], stride)


class MainLoop:
    """Consumers call `multiply(sums, turn, depth, warp)`, which returns the next tile's turn. The depth is at least 1.

    A is dense along the depth, and so is an FP8 B. A stage is A's tile and then B's, which one of the `feeders` fills.
    """

    def __init__(self, a: Operand, b: Operand, tiling: HopperTiling, writers: int = 1, b_parts: int = 1):
        self._tiling, self.stage_terms = tiling, LINE_BYTES // ITEM_BYTES[a.dtype]
        self.a, self.b = Source(a, tiling.rows), Source(b, tiling.columns, b_parts)
        self.pipe = Pipe(0, tiling.stage_bytes, tiling.stages, tiling.barrier_start, tiling.warps, writers)
        self.sums = WarpTile(WARP_ROWS, tiling.columns)
        self.multiply = self._fp8_multiplier() if a.dtype in FORMATS else self._multiplier()

    def blocks(self, tiles: Expr) -> Expr:
        """A block takes every `gridDim.x`th tile."""
        return smaller(tiles, PROCESSORS * self._tiling.resident)

    def steps(self, depth: Expr):
        """`for step in loop.steps(depth)`."""
        return grid(self._step_count(depth), attrs="u1")

    def b_place(self, turn: Expr) -> Expr:
        return self.pipe.place(turn) + self.a.tile.bytes

    def _step_count(self, depth: Expr) -> Expr:
        return ceil_div(cast(depth, i32), self.stage_terms)

    def _staggerer(self) -> Function:
        """The first consumer starts its last step as the second starts the one `lag` before, or else its first."""
        lag, threads = self._tiling.lag, self._tiling.consumers * WARPGROUP

        @script
        def stagger(step: i32, depth: i64, warp: i32):
            if lag > 0:
                meeting = larger(self._step_count(depth) - 1 - warp // CONSUMER_WARPS * lag, i32(0))
                if step == meeting:
                    wait_at_barrier(FREE_BARRIER, threads)

        return stagger

    def _own_rows(self, turn: Expr, warp: Expr) -> Expr:
        return self.a.matrix.part(self.pipe.place(turn), warp // CONSUMER_WARPS * CONSUMER_ROWS)

    def _multiplier(self) -> Function:
        """A stage's products start before the last one's have ended, so the tensor cores never run dry."""
        pipe, tile, pin = self.pipe, self.sums, pinner(self.sums)
        start_product, stagger = product(tile, self.a.matrix, self.b.matrix), self._staggerer()

        @script
        def multiply(sums: tile.type, turn: u32, depth: i64, warp: i32) -> u32:
            tile.clear(sums)
            pin(sums)
            for step in self.steps(depth):
                pipe.await_filled(turn)
                stagger(step, depth, warp)
                fence()
                start_product(sums, self._own_rows(turn, warp), self.b_place(turn))
                commit()
                await_earlier_products()
                if step > 0:
                    pipe.release(turn - u32(1))
                turn += u32(1)
            await_products()
            pin(sums)
            pipe.release(turn - u32(1))
            return turn

        return multiply

    def _fp8_multiplier(self) -> Function:
        """The tensor cores' sums keep about 14 bits, so they take one stage at a time, and the threads add that to
        theirs. Meanwhile another consumer has the tensor cores. A wide tile leaves registers for half of it at once."""
        pipe, tile, stagger = self.pipe, self.sums, self._staggerer()
        parts = 1 if tile.columns <= _SUM_REGISTERS else 2
        part = WarpTile(WARP_ROWS, tile.columns // parts)
        start_product, pin = product(part, self.a.matrix, self.b.matrix, overwrites=True), pinner(part)

        @script
        def multiply(sums: tile.type, turn: u32, depth: i64, warp: i32) -> u32:
            recent = register_tensor(f32, part.shape)
            tile.clear(sums)
            for step in self.steps(depth):
                pipe.await_filled(turn)
                stagger(step, depth, warp)
                for number in unrolled(parts):
                    columns = self.b.matrix.part(self.b_place(turn), number * part.columns)
                    pin(recent)
                    fence()
                    start_product(recent, self._own_rows(turn, warp), columns)
                    commit()
                    await_products()
                    pin(recent)
                    if number == parts - 1:
                        pipe.release(turn)
                    for r, c in part.registers():
                        sums[r, number * part.lane_columns + c] += recent[r, c]
                turn += u32(1)
            return turn

        return multiply
