from typing import NamedTuple

from _hpex_kernels.kernel import Kernel, Target

BEAMS = 4


class Problem(NamedTuple):
    unit: int
    """The bytes that the innermost axis is counted in. A CUDA thread moves one unit of each beam."""
    dense: bool
    """Whether that axis's units are neighbours."""
    in_place: bool = True
    wide_bounds: bool = False
    """Whether `start` and `end` have 64 bits or 32."""


class CudaSchedule(NamedTuple):
    threads: int
    blocks: int
    """The most for each multiprocessor. Only the device knows how much there is to move, so blocks loop."""


class CpuSchedule(NamedTuple):
    piece: int
    """The most units of a row that one task takes."""
    step: int
    """The bytes of each beam that are held in registers."""
    streams_from: int | None = None
    """The size in bytes from which the result is stored past the cache, or None for never."""


_LARGER_THAN_CACHE = 1 << 24


def _space(problem: Problem, target: Target, overwrites_what_it_read: bool) -> list[CudaSchedule | CpuSchedule]:
    if not target.is_cpu:
        shapes = (256, 32), (128, 64), (512, 16), (256, 8), (256, 128), (128, 256)
        return [CudaSchedule(*shape) for shape in shapes]
    space = [
        CpuSchedule(16384, 64, None if overwrites_what_it_read else _LARGER_THAN_CACHE),
        CpuSchedule(16384, 64),
        CpuSchedule(16384, 64, 0),
        CpuSchedule(16384, 128),
        CpuSchedule(16384, 128, 0),
        CpuSchedule(4096, 64),
        CpuSchedule(65536, 64),
    ]
    return list(dict.fromkeys(space))


REORDER: Kernel[Problem, CudaSchedule | CpuSchedule] = Kernel(
    "kv_reorder",
    lambda problem, target: _space(problem, target, problem.in_place),
    "kv_cache.cpu:reorder",
    "kv_cache.cuda:reorder",
)
INTERLEAVE: Kernel[Problem, CudaSchedule | CpuSchedule] = Kernel(
    "interleave",
    lambda problem, target: _space(problem, target, False),
    "kv_cache.cpu:interleave",
    "kv_cache.cuda:interleave",
)
