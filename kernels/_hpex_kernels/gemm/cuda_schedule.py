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
# A warp of 64 x 64 converts and loads the least for each product, but leaves no registers for a second set of sums.
_WIDE_WARPS = Tiling(128, 128, 128, 3, 2, 2), Tiling(128, 256, 128, 3, 2, 4), Tiling(256, 128, 128, 3, 4, 2)
_NARROW_WARPS = Tiling(128, 128, 128, 3, 2, 4), Tiling(128, 64, 128, 4, 2, 2), Tiling(64, 128, 128, 4, 1, 4)


def space(problem: Problem, target: Target) -> list[Tiling]:
    is_short = has_short_fp8_sums(target)
    tilings: tuple[Tiling, ...]
    if problem.few_rows:
        tilings = _FEW_ROWS
    elif problem.few_tiles:
        tilings = *_FEW_TILES, _NARROW_WARPS[0]
    else:
        tilings = _NARROW_WARPS if is_short else _WIDE_WARPS + _NARROW_WARPS
    fitting = [tiling for tiling in tilings if tiling.shared_bytes() <= target.shared_bytes]
    if not is_short and target.arch not in ("sm_80", "sm_86", "sm_87"):
        # The assembler converts to float16 there anyway. Doing so ourselves saves its addition after each product.
        fitting += [tiling._replace(widens=True) for tiling in fitting[:2]]
    return fitting
