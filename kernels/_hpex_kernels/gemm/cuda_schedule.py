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
# A warp of 64 x 64 loads and converts the least, but has no registers for the second set of sums that short ones need.
_WIDE_WARPS = Tiling(128, 128, 128, 3, 2, 2), Tiling(128, 256, 128, 3, 2, 4), Tiling(256, 128, 128, 3, 4, 2)
_SHALLOW_STAGES = Tiling(128, 128, 64, 4, 2, 2)
# float32 needs the registers to split its operands.
_SMALL_WARPS = Tiling(64, 128, 128, 3, 2, 4), Tiling(128, 64, 128, 3, 4, 2), Tiling(64, 64, 128, 4, 2, 2)


def _wide_warps(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    if not problem.is_fp8 and problem.a_along_depth and problem.b_along_depth:
        return _SHALLOW_STAGES, *_WIDE_WARPS[1:]  # with deep stages, four warps would spill their copies' addresses
    # Four warps need a second block to fill their pauses, and sm_80 has room for one only with shallower stages.
    if 2 * _SHALLOW_STAGES.shared_bytes() <= target.shared_bytes < 2 * _WIDE_WARPS[0].shared_bytes():
        return _SHALLOW_STAGES, *_WIDE_WARPS
    return _WIDE_WARPS


def _tilings(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    if problem.few_rows:
        return _FEW_ROWS
    if problem.a == "float32":
        return (*_FEW_TILES[:3], _SMALL_WARPS[0]) if problem.few_tiles else _SMALL_WARPS
    if problem.few_tiles:
        return *_FEW_TILES, _NARROW_WARPS[0]
    has_short_sums = problem.is_fp8 and has_short_fp8_sums(target)
    return _NARROW_WARPS if has_short_sums else (*_wide_warps(problem, target), *_NARROW_WARPS)


def space(problem: Problem, target: Target) -> list[Tiling]:
    return [tiling for tiling in _tilings(problem, target) if tiling.shared_bytes() <= target.shared_bytes]
