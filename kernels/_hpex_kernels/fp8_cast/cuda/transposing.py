"""Turning a tile of codes on its side: blocks of 4 x 4 bytes in registers, and then their words in shared memory.

There a column of the tile is 128 bytes, one word from each bank. The order of its 16-byte pieces depends on the
column's group, so that neither the words that a warp writes nor the pieces that it reads share a bank.
"""

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64, meta, repeat, spatial, u8, u32
from hidet.lang.cuda import threadIdx

from _hpex_kernels.fp8_cast.cuda.groups import CODE_WORDS
from _hpex_kernels.fp8_cast.maths import padded
from _hpex_kernels.fp8_cast.schedule import GROUP, CudaTiles
from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.cuda.fp8 import pick_bytes
from _hpex_kernels.lib.script import script

TILE_ROWS, BAND_ROWS = 128, 4
"""A band is the rows whose codes in one column fill a word."""
BANDS = TILE_ROWS // BAND_ROWS
WARP_BANDS, WARP_GROUPS = 4, 8
"""What a warp must stage at once, to write one word to each bank."""
_PIECE_BYTES, _PIECES = 16, 8


def _word_at(column: Expr, band: Expr) -> Expr:
    return column * BANDS + (band ^ (column // GROUP % _PIECES * 4))


@script
def stage_band(tile: ~u32, codes: ~u32, band: i32, first_column: i32):
    """`codes` are one group's, from each row of the band."""
    for word in meta.range(CODE_WORDS):
        for pair, choice in meta.each([[0, u32(0x5140)], [2, u32(0x7362)]]):
            upper = pick_bytes(codes[word], codes[CODE_WORDS + word], choice)
            lower = pick_bytes(codes[2 * CODE_WORDS + word], codes[3 * CODE_WORDS + word], choice)
            column = first_column + 4 * word + pair
            tile[_word_at(column, band)] = pick_bytes(upper, lower, u32(0x5410))
            tile[_word_at(column + 1, band)] = pick_bytes(upper, lower, u32(0x7632))


def tile_writer(schedule: CudaTiles):
    at_once, piece_type = schedule.threads // _PIECES, WORDS[4]
    mapping = repeat(schedule.columns // at_once, 1, attrs="uu") * spatial(at_once, _PIECES)

    @script
    def write_tile(transposed: ~u8, tile: ~u32, top: i32, left: i32, rows: i64, width: i64):
        for column, piece in mapping.on(threadIdx.x):
            row = top + piece * _PIECE_BYTES
            if left + column < width and row < rows:
                place = transposed + (left + column) * padded(rows) + row
                cast(place, ~piece_type)[0] = cast(tile + _word_at(column, piece * 4), ~piece_type)[0]

    return write_tile
