"""How a matrix product is cut up on the CPU."""

from typing import NamedTuple

from _hpex_kernels.kernel import Target

GROUP = 64
"""The columns that are staged together, which fill a cache line even as 8-bit floats."""
WIDEST = 2048
"""The most columns of a task."""
_PRODUCTS_PER_WORKER = 1 << 18  # fewer are done sooner than another thread can be woken


class Tiling(NamedTuple):
    tile_rows: int
    tile_vectors: int
    """The sums that stay in registers."""
    depth: int = 256
    """The words that are summed at a time. A tile's columns of them should fit the first cache."""
    block_rows: int = 288
    """The rows that are staged together, whose words should fit the second cache. Most tasks have no more."""
    block_columns: int = 256
    """The columns of a task that has all its rows. One with fewer may be wider."""
    few_rows: int = 8
    """Up to this many rows, the right operand is not staged but widened in registers."""
    streams: int = 4
    """The lines of it that are then read side by side, if the sum runs along them. A power of two."""
    lead: int = 1024
    """How many bytes ahead each of those is prefetched."""


def tilings(target: Target) -> list[Tiling]:
    """The default first."""
    wide, narrow = ((6, 2), (4, 2)) if target.lanes == 8 else ((6, 4), (12, 2))
    return [
        Tiling(*wide),
        Tiling(*wide, depth=128, few_rows=4),
        Tiling(*wide, block_rows=144, block_columns=512, few_rows=16),
        Tiling(*narrow, depth=512, block_rows=96),
    ]


def useful_workers(rows: int, columns: int, depth: int, threads: int) -> int:
    """Reading an item costs about what 4 rows of products do, and writing a result what 16 terms do."""
    return max(min((rows + 4) * columns * (depth + 16) // _PRODUCTS_PER_WORKER, threads), 1)
