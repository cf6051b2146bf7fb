"""Tile shapes for the grouped products on sm_90a."""

from typing import NamedTuple

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.moe.cuda_schedule import mixture_scratch
from _hpex_kernels.moe.problem import Problem, Scratch, Sizes


class HopperSchedule(NamedTuple):
    """Both products take one tiling. In the first, half of the columns are the gate's and half the up projection's."""

    rows: int
    columns: int
    stages: int
    lag: int = 0

    @property
    def tiling(self) -> HopperTiling:
        return HopperTiling(self.rows, self.columns, self.stages, lag=self.lag)

    def scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        return mixture_scratch(problem, sizes, self.rows)


# The widest tile reads the least from L2. The others waste less on experts that are narrow or have few tokens.
_SCHEDULES = (
    HopperSchedule(128, 256, 4, lag=1),
    HopperSchedule(128, 256, 4),
    HopperSchedule(128, 128, 6, lag=2),
    HopperSchedule(64, 128, 4),
)


def space(problem: Problem, target: Target) -> list[HopperSchedule]:
    """`wgmma` would round float32, and TMA moves whole chunks. With few rows, `mma.sync` keeps up with the memory."""
    if problem.biased or problem.keeps_projections or problem.interleaved:  # its consumers do no more than gate
        return []
    is_served = target.is_hopper and problem.dtype != "float32" and problem.aligned and not problem.few_rows
    return [one for one in _SCHEDULES if is_served and one.tiling.shared_bytes() <= target.shared_bytes]
