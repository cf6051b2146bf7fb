"""The Hidet Script behind tiles on a GPU, from `lib/`'s copies and products. A `shape` is one warp's share."""

import functools

from hidet.ir.func import Function
from hidet.lang import i32, i64, meta, register_tensor, repeat, u32

from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.cuda import warp_tile
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.mma import MMA
from _hpex_kernels.lib.cuda.operand import Operand, fragment_loader
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD, SharedTile
from _hpex_kernels.lib.cuda.tile_copy import Loader, gatherer
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.script import script, unrolled
from hpex_hidet.script._hidet import scripted
from hpex_hidet.script._tiles.tile import Shape

layout = functools.cache(SharedTile)
_warp_tile = functools.cache(WarpTile)


@scripted
def chunk_loader(tile: SharedTile, threads: int) -> Function:
    """`load(start, source, rows, columns, stride)`."""
    if tile.rows % min(threads // tile.panel_chunks, tile.rows):  # the faster loader takes only whole turns
        return gatherer(tile, threads, True, lambda row, stride: row * stride, meta.types([i64]))
    loader = Loader(tile, threads, aligned=True)

    @script
    def load(start: i32, source: tile.pointer, rows: i32, columns: i32, stride: i64):
        loader.load(start, loader.cursor(source, stride), rows, columns, stride)

    return load


@scripted
def pair_storer(dtype: Dtype) -> Function:
    """`store(target, two_floats)`."""
    return Elements(dtype, 2).store


@scripted
def stager(shape: Shape, target: SharedTile) -> Function:
    """`stage(start, registers)`."""
    tile = _warp_tile(*shape)
    stage_rows = warp_tile.stager(tile, target)

    @script
    def stage(start: i32, registers: tile.type):
        first_row = THREAD // WARP * tile.rows
        if first_row < target.rows:
            stage_rows(start, first_row, registers)

    return stage


@scripted
def multiplier(
    shape: Shape, depth: int, a: SharedTile, is_a_transposed: bool, b: SharedTile, is_b_transposed: bool
) -> Function:
    """`multiply(sums, a_start, b_start)` adds the product of two shared tiles."""
    tile, mma, blocks = _warp_tile(*shape), MMA[a.dtype], shape[0] // 16
    load_a = fragment_loader(Operand(a.dtype, not is_a_transposed), a, True, THREAD // WARP * tile.rows, 0)
    load_b = fragment_loader(Operand(b.dtype, is_b_transposed), b, False, 0, 0)
    # A float32 step is some ten times the code of the others.
    steps = repeat(depth // (2 * a.lanes), attrs="u1" if a.dtype == "float32" else "u")

    @script
    def multiply(sums: tile.type, a_start: i32, b_start: i32):
        a_words, b_words = register_tensor(u32, [blocks, 4]), register_tensor(u32, [2, 2])
        for step in steps.on(0):
            for i in unrolled(blocks):
                load_a(~a_words[i, 0], a_start, 16 * i, step)
            for j in unrolled(tile.columns // 16):
                load_b(b_words, b_start, 16 * j, step)
                for half, i in unrolled(2, blocks):
                    c = 4 * j + 2 * half
                    mma(~sums[2 * i, c], ~sums[2 * i + 1, c], ~a_words[i, 0], ~b_words[half, 0])

    return multiply


@scripted
def chained_multiplier(shape: Shape, depth: int, b: SharedTile) -> Function:
    """`multiply(sums, a, b_start)` adds the product of a tile in registers and a shared one."""
    tile, left = _warp_tile(*shape), _warp_tile(shape[0], depth)
    multiply_from_row = warp_tile.chained_product(tile, left, b)

    @script
    def multiply(sums: tile.type, a: left.type, b_start: i32):
        multiply_from_row(sums, a, b_start, 0)

    return multiply
