"""Turning a tile of codes on its side. The codes of four rows share a word, so that it is words that are transposed."""

from hidet.lang import cast, f32, i32, i64, register_tensor, u8, u32

from _hpex_kernels.fp8_cast.maths import padded
from _hpex_kernels.fp8_cast.schedule import CpuTiles
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.transpose import transposer
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import same_words, words
from _hpex_kernels.lib.lanewise import from_bits
from _hpex_kernels.lib.script import script

BAND_ROWS = 4


@script
def stage(band: ~words, codes: words):
    """Each row's codes enter at the top, and after the fourth the first row's are at the bottom."""
    band[0] = band[0] >> u32(8) | codes << u32(24)


def tile_writer(schedule: CpuTiles, lanes: int):
    across, transpose, floats = schedule.columns // lanes, transposer(lanes), Elements("float32", lanes)

    @script
    def write_tile(transposed: ~u8, tile: ~words, top: i32, left: i32, height: i32, count: i32, rows: i64):
        for padding in range(cast(padded(height), i32) - height):
            for vector in range(ceil_div(count, lanes)):
                stage(tile + (height + padding) // BAND_ROWS * across + vector, same_words(u32(0)))
        bands, square = cast(padded(height), i32) // BAND_ROWS, register_tensor(vec, [lanes])
        for vector in range(ceil_div(count, lanes)):
            for step in range(ceil_div(bands, lanes)):
                for i in in_registers(lanes):
                    square[i] = from_bits(tile[(step * lanes + i) * across + vector])
                transpose(square)
                for i in in_registers(lanes):
                    if vector * lanes + i < count:
                        line = cast(transposed + (left + vector * lanes + i) * padded(rows) + top, ~f32)
                        floats.store(line + step * lanes, square[i], bands - step * lanes)

    return write_tile
