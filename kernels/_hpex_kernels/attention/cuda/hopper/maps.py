"""Attention's tensors as the copy engine sees them."""

from collections.abc import Sequence

from hidet.ir.expr import Expr

from _hpex_kernels.lib.cuda.hopper.copies import TileCopy
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.launch import TensorMap


def heads_copy(tile: SharedTile) -> TileCopy:
    """Its corner is a channel, a token, a head and a sequence."""
    return TileCopy(tile, 4)


def heads_map(
    tile: SharedTile, tensor: Expr, strides: Sequence[Expr], rows: Sequence[Expr], channels: int
) -> TensorMap:
    """`strides` and `rows` are those of the batch, the head and the token."""
    return heads_copy(tile).map_of(tensor, [channels, *rows[::-1]], strides[::-1])
