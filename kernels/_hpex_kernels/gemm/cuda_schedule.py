from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.tiling import Tiling, has_short_fp8_sums

LARGE_TILE = 128

# Narrow tiles give every multiprocessor a block, and deep stages keep enough of B in flight to fill the bus.
_FEW_ROWS = (
    Tiling(16, 32, 512, 4, 1, 1, 4),
    Tiling(16, 16, 512, 6, 1, 1, 4),
    Tiling(16, 32, 256, 4, 1, 1, 4),
    Tiling(16, 64, 256, 4, 1, 2, 2),
    Tiling(16, 64, 512, 4, 1, 2, 4),
    Tiling(16, 128, 128, 4, 1, 4),
)
_FEW_TILES = (
    Tiling(64, 64, 128, 4, 2, 2),
    Tiling(64, 32, 256, 4, 1, 1, 4),
    Tiling(32, 32, 256, 4, 1, 1, 4),
    Tiling(64, 128, 128, 4, 1, 4),
)
_NARROW_WARPS = Tiling(128, 128, 128, 3, 2, 4), Tiling(128, 64, 128, 4, 2, 2), Tiling(64, 128, 128, 4, 1, 4)
# A warp of 64 x 64 loads and converts the least, but has no registers to spare for FP8 `mma.sync` or for transposing.
_WIDE_WARPS = (
    Tiling(128, 128, 128, 3, 2, 2, widens=True),
    Tiling(128, 256, 128, 3, 2, 4, widens=True),
    Tiling(256, 128, 128, 3, 4, 2, widens=True),
)


def _tilings(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    if problem.few_rows:
        return _FEW_ROWS
    return (*_FEW_TILES, _NARROW_WARPS[0]) if problem.few_tiles else _NARROW_WARPS


def space(problem: Problem, target: Target) -> list[Tiling]:
    tilings = _tilings(problem, target)
    is_large = not (problem.few_rows or problem.few_tiles)
    wide = _WIDE_WARPS if is_large and problem.a_along_depth and problem.b_along_depth else ()
    if target.generation < 89:
        tilings = *wide, *tilings
    elif not has_short_fp8_sums(target):  # converting by ourselves saves the addition that ends each instruction
        tilings = *tilings, tilings[0]._replace(widens=True), *wide
    return [tiling for tiling in tilings if tiling.shared_bytes() <= target.shared_bytes]
