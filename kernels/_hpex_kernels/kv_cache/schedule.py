from typing import NamedTuple

from _hpex_kernels.kernel import LARGER_THAN_CACHE, Kernel, Target

BEAMS = 4


class Problem(NamedTuple):
    unit: int
    """The bytes that the innermost axis is counted in. A CUDA thread moves one unit of each beam."""
    dense: bool
    """Whether that axis's units are neighbours."""
    exchanges: bool = False
    """Whether beams take each other's places, as they do when they are reordered in place."""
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


def _space(problem: Problem, target: Target) -> list[CudaSchedule | CpuSchedule]:
    if not target.is_cpu:
        shapes = (256, 32), (128, 64), (512, 16), (256, 8), (256, 128), (128, 256)
        return [CudaSchedule(*shape) for shape in shapes]
    cached = [CpuSchedule(piece, step) for piece in (16384, 4096, 65536) for step in (128, 64)]
    if problem.exchanges:  # every line that is written has just been read
        return [*cached]
    return [CpuSchedule(16384, 128, LARGER_THAN_CACHE), *cached[:3], *(s._replace(streams_from=0) for s in cached[:3])]


REORDER = Kernel("kv_reorder", _space, "kv_cache.cpu:reorder", "kv_cache.cuda:reorder")
INTERLEAVE = Kernel("kv_interleave", _space, "kv_cache.cpu:interleave", "kv_cache.cuda:interleave")
