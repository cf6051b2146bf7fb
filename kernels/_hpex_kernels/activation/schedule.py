from typing import Literal, NamedTuple

from _hpex_kernels.kernel import LARGER_THAN_CACHE, Dtype, Kernel, Target, access_lanes

Kind = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]


class Problem(NamedTuple):
    kind: Kind
    dtype: Dtype
    up: Literal["none", "apart", "half"]
    """Where the gate's other factor is. As a `half` it lies in the rows of x, and its gradient in those of x's."""
    backward: bool
    aligned: bool

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.dtype) if self.aligned else 1


class CudaSchedule(NamedTuple):
    threads: int
    tasks: int
    """How many accesses each thread has in flight, for each input."""


class CpuSchedule(NamedTuple):
    ahead: int
    """How many bytes ahead memory is prefetched, or 0. The CPU's own prefetcher starts again at each page."""
    streams_from: int | None = None
    """The size in bytes from which the outputs are stored past the cache, or None for never."""


def _space(problem: Problem, target: Target) -> list[CudaSchedule | CpuSchedule]:
    if target.is_cpu:
        return [
            CpuSchedule(1024, LARGER_THAN_CACHE),
            *(CpuSchedule(ahead, streams_from) for ahead in (1024, 2048, 0) for streams_from in (None, 0)),
        ]
    return [CudaSchedule(*shape) for shape in ((128, 2), (256, 2), (128, 4), (256, 4), (256, 1), (512, 1))]


ACTIVATION = Kernel("activation", _space, "activation.cpu:apply", "activation.cuda:apply")
