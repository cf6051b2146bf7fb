from collections.abc import Callable
from typing import Any, NamedTuple

from _hpex_kernels.kernel import ITEM_BYTES, Target, ceil_div
from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe.problem import MatrixProblem, Problem, Scratch, Sizes

TILE_WORDS = 4
"""What the routing says of each tile of slots."""
_PAIRS_A_BLOCK, _MOST_ROUTING_BLOCKS = 2048, 64


def routing_blocks(problem: Problem, pairs: Any) -> Any:
    """Each adds up the counts of all, so there are never many."""
    return 1 if problem.few_rows else ceil_div(pairs, _PAIRS_A_BLOCK + pairs // _MOST_ROUTING_BLOCKS)


def most_tiles(tile_rows: int, pairs: Any, experts: Any, smaller: Callable[[Any, Any], Any] = min) -> Any:
    """However the pairs fall: each expert that has any may end in a tile of one. Kernels bring their `smaller`."""
    return (pairs + smaller(pairs, experts) * (tile_rows - 1)) // tile_rows


def mixture_scratch(problem: Problem, sizes: Sizes, tile_rows: int) -> Scratch:
    pairs, item_bytes = sizes.tokens * sizes.top_k, ITEM_BYTES[problem.dtype]
    counts = routing_blocks(problem, pairs) * sizes.experts
    words = TILE_WORDS * most_tiles(tile_rows, pairs, sizes.experts) + 3 * pairs + counts
    return Scratch(4 * words, pairs * sizes.inner * item_bytes, pairs * sizes.hidden * item_bytes)


class CudaSchedule(NamedTuple):
    """Two tilings, which differ only in their columns."""

    rows: int
    gated_columns: int
    """Of the gate, and as many of the up projection."""
    down_columns: int
    depth_bytes: int
    stages: int
    warps_down: int
    warps_across: int
    warps_deep: int = 1

    @property
    def gating(self) -> Tiling:
        return self.down._replace(columns=self.gated_columns)

    @property
    def down(self) -> Tiling:
        warps = self.warps_down, self.warps_across, self.warps_deep
        return Tiling(self.rows, self.down_columns, self.depth_bytes, self.stages, *warps)

    def tiles_of_all_tokens(self, tokens: Any, inner: Any) -> Any:
        return ceil_div(tokens, self.rows) * ceil_div(inner, self.gated_columns)

    def scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        return mixture_scratch(problem, sizes, self.rows)

    def peaks_scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        return Scratch(0, 0, 4 * sizes.experts * self.tiles_of_all_tokens(sizes.tokens, sizes.inner))


# Narrow tiles give every multiprocessor a block, and deep stages keep enough of the matrices in flight to fill the bus.
_FEW_ROWS = (
    CudaSchedule(16, 32, 32, 256, 4, 1, 1, 4),
    CudaSchedule(16, 32, 64, 256, 4, 1, 2, 2),
    CudaSchedule(16, 32, 32, 512, 4, 1, 1, 4),
    CudaSchedule(16, 64, 128, 128, 4, 1, 4),
    CudaSchedule(32, 32, 64, 256, 3, 1, 2, 2),
    CudaSchedule(16, 32, 32, 128, 6, 1, 2, 2),
)
# A warp of 64 x 32 sums loads less for each product, but float32 needs the registers to split its operands.
_WIDE_WARPS = (
    CudaSchedule(128, 64, 128, 128, 3, 2, 4),
    CudaSchedule(64, 64, 128, 128, 4, 1, 4),
    CudaSchedule(128, 32, 64, 128, 4, 2, 2),
)
_NARROW_WARPS = (
    CudaSchedule(64, 64, 128, 128, 3, 2, 4),
    CudaSchedule(64, 32, 64, 128, 4, 2, 2),
    CudaSchedule(128, 32, 64, 128, 3, 4, 2),
    CudaSchedule(32, 64, 128, 128, 4, 1, 4),
)


def space(problem: Problem, target: Target) -> list[CudaSchedule]:
    schedules: tuple[CudaSchedule, ...]
    if problem.few_rows:
        schedules = _FEW_ROWS
    else:
        schedules = _NARROW_WARPS if problem.dtype == "float32" or not problem.aligned else _WIDE_WARPS + _NARROW_WARPS
    return [one for one in schedules if max(one.gating.shared_bytes(2), one.down.shared_bytes()) <= target.shared_bytes]


def matrix_space(problem: MatrixProblem, target: Target) -> list[Tiling]:
    wide = [Tiling(128, 128, 64, 4, 2, 4), Tiling(128, 128, 128, 3, 2, 4)]
    narrow = [Tiling(64, 128, 128, 3, 2, 4), Tiling(64, 64, 128, 4, 2, 2)]
    tilings = narrow if problem.dtype == "float32" or not problem.aligned else wide + narrow
    return [one for one in tilings if one.shared_bytes() <= target.shared_bytes]
