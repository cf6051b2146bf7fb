"""Tile shapes for the product on sm_90a."""

from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.hopper_tiling import HopperTiling

# The widest tile reads the least from L2. It has room for a fourth stage, or for all of its results on their way out.
_MANY_TILES = (
    HopperTiling(128, 256, 4, lag=1),
    HopperTiling(128, 256, 3, outgoing=4),
    HopperTiling(128, 192, 4, outgoing=3, lag=2),
    HopperTiling(128, 128, 6, lag=2),
)
_FEW_TILES = (
    HopperTiling(64, 64, 6, outgoing=1),
    HopperTiling(64, 32, 8, outgoing=1),
    HopperTiling(128, 64, 8, outgoing=1),
    HopperTiling(128, 128, 6),
)


def space(problem: Problem, target: Target) -> list[HopperTiling]:
    """FP8 `wgmma` cannot transpose, and TMA stores whole chunks. With few rows, `mma.sync` keeps up with the memory."""
    is_served = problem.a_along_depth and problem.b_along_depth and problem.aligned and not problem.few_rows
    tilings = (
        (_FEW_TILES if problem.few_tiles else _MANY_TILES) if target.is_hopper and problem.is_fp8 and is_served else ()
    )
    return [tiling for tiling in tilings if tiling.shared_bytes() <= target.shared_bytes]
