"""How a block on sm_90a shares out its tiles of a matrix product. Plain data, so that a schedule can be one."""

from typing import NamedTuple

from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS, SLOT_BARRIER_BYTES

LINE_BYTES = 128
"""The longest row that TMA can swizzle: the depth of a stage, and the width of a panel of results."""


class HopperTiling(NamedTuple):
    rows: int
    """A consumer takes 64 of them, and all the columns."""
    columns: int
    stages: int
    outgoing: int = 2
    """The panels of results that each warp can leave to the copy engine while it goes on."""
    lag: int = 0
    """The stages by which the second of two consumers trails the first at the end of a tile, at most `stages - 2`.
    Each then finishes its results during the other's products, but so many fewer stages are on their way in."""

    @property
    def consumers(self) -> int:
        return self.rows // CONSUMER_ROWS

    @property
    def warps(self) -> int:
        """Of all the consumers."""
        return self.consumers * CONSUMER_WARPS

    @property
    def resident(self) -> int:
        """Blocks on one multiprocessor. A lone consumer needs another's products to fill its pauses."""
        return 2 if self.consumers == 1 else 1

    @property
    def depth_bytes(self) -> int:
        return LINE_BYTES

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES

    @property
    def outgoing_start(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def barrier_start(self) -> int:
        return self.outgoing_start + self.outgoing * self.rows * LINE_BYTES

    def shared_bytes(self) -> int:
        return self.barrier_start + self.stages * SLOT_BARRIER_BYTES
