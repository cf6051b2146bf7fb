"""The order in which the tiles are taken."""

from hidet.ir.func import Function
from hidet.lang import i32

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.script import script, smaller

_BAND_ROWS = 2048


def tile_finder(rows: int, columns: int) -> Function:
    """`find(layer, top, left, index, height, width)`, for tiles of so many rows and columns.

    They go down a band of rows and then across, so those that run together cover a square and share it in L2.
    """
    band = _BAND_ROWS // rows

    @script
    def find_tile(layer: ~i32, top: ~i32, left: ~i32, index: i32, height: i32, width: i32):
        tiles_down, tiles_across = ceil_div(height, rows), ceil_div(width, columns)
        layer[0], in_matrix = index // (tiles_down * tiles_across), index % (tiles_down * tiles_across)
        above = in_matrix // tiles_across // band * band
        tall, within = smaller(band, tiles_down - above), in_matrix - above * tiles_across
        top[0], left[0] = (above + within % tall) * rows, within // tall * columns

    return find_tile
