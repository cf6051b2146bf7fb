from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from _hpex_kernels.kernel import Dtype, Kernel, Target

Index = Literal["int32", "int64"]

CHUNK = 4
"""The neighbouring items that a CUDA thread takes together."""


class Offsets(NamedTuple):
    permute: Index
    lengths: Index


class Segments(NamedTuple):
    """Copies need only the size of an item."""

    index_bytes: int
    weight_bytes: int
    """0 where there are no weights."""


class Expansion(NamedTuple):
    permute: Index
    input_offsets: Index
    output_offsets: Index


class Features(NamedTuple):
    permute: Index
    unit_bytes: int
    """What a feature's size and address are multiples of."""


class Gradient(NamedTuple):
    permute: Index
    dtype: Dtype
    lanes: int = 1
    """On CUDA, what a feature's size and address are multiples of."""


class Bounds(NamedTuple):
    rows: Index
    indices: Index
    offsets: Index


class CudaSchedule(NamedTuple):
    threads: int
    chunks: int
    """For each thread."""

    @property
    def tile(self) -> int:
        return self.threads * self.chunks * CHUNK


class CpuSchedule(NamedTuple):
    tile: int
    """The items of one task. In a prefix sum, the fewest that are worth a thread."""
    ahead: int = 0
    """How many segments or samples ahead the source is prefetched, or 0 for not at all."""
    streams_from: int | None = None
    """The size in bytes from which long runs of the output are stored past the cache, or None for never."""


def _space(*on_cpu: tuple[Any, ...]) -> Callable[[Any, Target], Sequence[CudaSchedule | CpuSchedule]]:
    on_cuda = (256, 2), (128, 2), (256, 1), (128, 4), (256, 4), (512, 1)

    def space(problem: Any, target: Target) -> Sequence[CudaSchedule | CpuSchedule]:
        return [CpuSchedule(*s) for s in on_cpu] if target.is_cpu else [CudaSchedule(*s) for s in on_cuda]

    return space


_LARGE = 6 << 20  # with its source, such an output is more than a few cores' share of the cache
_IN_ORDER = _space((65536,), (4096,), (16384,), (262144,))
_SCATTERED = _space((16384, 16), (16384, 0), (16384, 8), (16384, 32), (4096, 16), (131072, 16))
_JAGGED_COPY = _space(
    (16384, 16, _LARGE),
    (16384, 16, 0),
    (16384, 16),
    (16384, 0, _LARGE),
    (16384, 8, _LARGE),
    (16384, 32, _LARGE),
    (65536, 16, _LARGE),
)
_DENSE_COPY = _space((65536, 1, _LARGE), (65536, 1, 0), (65536, 0, 0), (65536,), (65536, 2, _LARGE), (16384, 1, _LARGE))


def _kernel(name: str, space: Any, builder: str) -> Kernel[Any, CudaSchedule | CpuSchedule]:
    return Kernel(name, space, f"sparse.cpu.{builder}", f"sparse.cuda.{builder}")


OFFSETS = _kernel("segment_offsets", _IN_ORDER, "offsets:offsets")
SEGMENTS = _kernel("permute_segments", _JAGGED_COPY, "segments:forward")
SEGMENTS_BACKWARD = _kernel("permute_segments_backward", _JAGGED_COPY, "segments:backward")
EXPAND = _kernel("expand_permute", _SCATTERED, "expansion:expand")
FEATURES = _kernel("permute_features", _DENSE_COPY, "features:forward")
FEATURES_BACKWARD = _kernel("permute_features_backward", _DENSE_COPY, "features:backward")
BOUNDS = _kernel("bounds_check", _IN_ORDER, "bounds:check")
