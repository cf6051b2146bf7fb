"""How a CUDA block shares out its tile of a matrix product. Plain data, so that a schedule can be one."""

from typing import NamedTuple

from _hpex_kernels.kernel import Target

STEP_BYTES = 32
"""The depth of one tensor-core instruction, whatever the dtype."""
WARPGROUP, CONSUMER_WARPS, CONSUMER_ROWS = 128, 4, 64
"""The threads and warps that run a `wgmma` together, and its rows."""
SLOT_BARRIER_BYTES = 16
"""The two mbarriers of each slot of a `Pipe`."""


def has_short_fp8_sums(target: Target) -> bool:
    """Whether FP8 `mma.sync` runs on 8-bit tensor cores, whose sums may keep as few as 14 bits.

    From sm_90 until sm_120 the assembler turns it into conversions, two float16 products and a float32 addition.
    """
    return target.generation == 89 or target.generation >= 120


class Tiling(NamedTuple):
    """All but `stages` are powers of two. A warp takes at least 16 x 16 sums, and two steps of each stage."""

    rows: int
    columns: int
    depth_bytes: int
    """Of each row of A and each column of B in one stage of the pipeline."""
    stages: int
    warps_down: int
    warps_across: int
    warps_deep: int = 1
    """So many warps split the depth of each stage. Their sums are added at the end, in a fixed order."""

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across * self.warps_deep

    @property
    def steps(self) -> int:
        """Of one warp in one stage."""
        return self.depth_bytes // STEP_BYTES // self.warps_deep

    @property
    def sums_pitch(self) -> int:
        """In floats. With the padding, the four rows that half a warp writes at once cover every bank."""
        return self.columns + 8

    def stage_bytes(self, matrices: int = 1) -> int:
        return (self.rows + matrices * self.columns) * self.depth_bytes

    def shared_bytes(self, matrices: int = 1) -> int:
        """The finished sums take the place of the stages."""
        sums_bytes = 4 * matrices * self.warps_deep * self.rows * self.sums_pitch
        return max(self.stages * self.stage_bytes(matrices), sums_bytes)
