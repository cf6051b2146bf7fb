from typing import Literal, NamedTuple

from _hpex_kernels.kernel import LARGER_THAN_CACHE, Dtype, Kernel, Target

PER_WORD = 8
"""The values in an int32, the lowest bits first."""


ZeroPoint = Dtype | Literal["packed"] | None


class Problem(NamedTuple):
    signed: bool
    scale: Dtype
    zero_point: ZeroPoint
    output: Dtype

    @property
    def has_float_zeros(self) -> bool:
        return self.zero_point not in (None, "packed")


class CudaSchedule(NamedTuple):
    threads: int
    rows: int
    """Rows of a group for which a thread keeps its scales and zero points in registers."""


class CpuSchedule(NamedTuple):
    columns: int
    """The widest tile. Its scales and zero points are widened once, and stay in the first cache."""
    rows: int
    streams_from: int | None = None
    """The size in bytes from which the output is stored past the cache, or None for never."""


def _space(problem: Problem, target: Target) -> list[CudaSchedule | CpuSchedule]:
    if target.is_cpu:
        tiles = (2048, 32), (1024, 32), (4096, 64)
        return [
            CpuSchedule(2048, 32, LARGER_THAN_CACHE),
            *(CpuSchedule(*tile, streams_from) for tile in tiles for streams_from in (None, 0)),
        ]
    return [CudaSchedule(*shape) for shape in ((128, 8), (256, 8), (128, 16), (128, 4), (256, 4), (256, 1))]


DEQUANTIZE = Kernel("int4", _space, "int4.cpu:dequantize", "int4.cuda:dequantize")
