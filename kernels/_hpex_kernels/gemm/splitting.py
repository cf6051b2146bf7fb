"""How many CUDA blocks share the depth of each tile."""

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.lib.tiling import Tiling

_MOST_WAVES = 4  # of blocks over the multiprocessors, which bounds the scratch
_LEAST_TERMS = 512  # of a split, on average
_LAUNCH_BYTES = 64 << 10  # what the second launch counts for. It has not been measured


def depth_splits(
    tiling: Tiling | HopperTiling,
    batches: int,
    rows: int,
    columns: int,
    depth: int,
    processors: int,
    item_bytes: int = 1,
) -> int:
    """1 if there is a tile for each multiprocessor. Otherwise the count with which the busiest moves the fewest bytes.

    Each split gets the same number of stages, but for the last, which gets at least one.
    """
    tiles = batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    steps, most = ceil_div(depth * item_bytes, tiling.depth_bytes), depth // _LEAST_TERMS
    if tiles >= processors or most < 2:
        return 1
    step_bytes = (tiling.rows + tiling.columns) * tiling.depth_bytes
    partial_bytes = 2 * 4 * tiling.rows * tiling.columns  # written and then read

    def bytes_moved(splits: int) -> int:
        if splits == 1:
            return steps * step_bytes
        waves = ceil_div(tiles * splits, processors)
        return waves * (ceil_div(steps, splits) * step_bytes + partial_bytes) + _LAUNCH_BYTES

    shares = (ceil_div(steps, min(waves * processors // tiles, most)) for waves in range(1, _MOST_WAVES + 1))
    return min(1, *(ceil_div(steps, share) for share in shares), key=bytes_moved)
