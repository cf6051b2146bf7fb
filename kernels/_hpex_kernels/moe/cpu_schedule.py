from typing import NamedTuple

from _hpex_kernels.kernel import ITEM_BYTES, Target
from _hpex_kernels.lib.cpu.matmul.tiling import Tiling, tilings
from _hpex_kernels.moe.problem import MatrixProblem, Problem, Scratch, Sizes

STRIP_FIELDS = 3
"""A strip is the pairs of one expert that a task multiplies together: the expert, its first slot, and their count."""


class CpuSchedule(NamedTuple):
    """The first fields of a `Tiling`."""

    tile_rows: int
    tile_vectors: int
    depth: int
    block_rows: int
    block_columns: int
    few_rows: int

    @property
    def tiling(self) -> Tiling:
        return Tiling(*self)

    def scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        pairs = sizes.tokens * sizes.top_k
        strips = sizes.experts + pairs // self.block_rows
        routes = 4 * (3 * pairs + STRIP_FIELDS * strips)
        return Scratch(routes, ITEM_BYTES[problem.dtype] * pairs * sizes.inner, 4 * pairs * sizes.hidden)

    def peaks_scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        return Scratch(0, 0, 4 * sizes.experts * workers)


def space(problem: Problem | MatrixProblem, target: Target) -> list[CpuSchedule]:
    return [CpuSchedule(*tiling[: len(CpuSchedule._fields)]) for tiling in tilings(target)]
