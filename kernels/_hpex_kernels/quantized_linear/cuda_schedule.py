"""How a block's warps share the product."""

from typing import NamedTuple

from _hpex_kernels.quantized_linear.problem import FEW_ROWS, PANEL, Problem

TILE_ROWS = 8
"""The rows of the input in one product of the tensor core."""
WARP_COLUMNS = 2 * PANEL


class CudaSchedule(NamedTuple):
    rows: int
    """Of a block. Each warp takes them all, and widens a weight once for them."""
    column_warps: int
    depth_warps: int
    """They take the groups in turn, and add up their sums at the end."""
    groups: int
    """Those whose codes a thread asks for before it uses any."""


def space(problem: Problem) -> list[CudaSchedule]:
    if problem.few_rows:  # a block is as narrow as can be, so that a layer has blocks for every multiprocessor
        groups = 16 // problem.bits  # 64 bytes a thread
        most = 16 if problem.aligned and problem.dtype != "float32" else 8  # the others need over 128 registers
        return [
            CudaSchedule(FEW_ROWS, 1, most >> halved, count) for halved in range(3) for count in (groups, groups // 2)
        ]
    rows = 32 if problem.dtype == "float32" else 64
    shapes = (rows, 4, 1), (rows, 2, 2), (rows, 1, 4), (rows // 2, 8, 1), (rows // 2, 4, 2), (rows // 2, 2, 4)
    return [CudaSchedule(*shape, 1) for shape in shapes]
