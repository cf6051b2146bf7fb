from typing import Literal, NamedTuple

from _hpex_kernels.kernel import LARGER_THAN_CACHE, Dtype, Kernel, Target, access_lanes

Name = Literal["exp", "sqrt", "rsqrt"]


class Problem(NamedTuple):
    function: Name
    input: Dtype
    output: Dtype
    backward: bool
    """If so, the inputs are the forward result and its gradient."""
    aligned: bool

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input, self.output) if self.aligned else 1


class CudaSchedule(NamedTuple):
    threads: int
    tasks: int
    """How many accesses each thread has in flight, for each input."""


class CpuSchedule(NamedTuple):
    ways: int
    """Pairs of vectors in one turn of the loop."""
    streams_from: int | None = None
    """The size in bytes from which the output is stored past the cache, or None for never."""


def _space(problem: Problem, target: Target) -> list[CudaSchedule | CpuSchedule]:
    if target.is_cpu:
        return [
            CpuSchedule(2, LARGER_THAN_CACHE),
            *(CpuSchedule(ways, streams_from) for ways in (2, 1, 4) for streams_from in (None, 0)),
        ]
    return [CudaSchedule(*shape) for shape in ((128, 2), (256, 2), (128, 4), (256, 4), (256, 1), (512, 1))]


FAST_MATH = Kernel("fast_math", _space, "fast_math.cpu:apply", "fast_math.cuda:apply")
