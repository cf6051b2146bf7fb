"""What the hardware can do at best: a copy or a read for a case that moves bytes, else a large matmul."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._bench import clocks
from hpex_hidet._bench.clocks import Call
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Limit, Timing
from hpex_hidet._cases.case import SHORT_NAMES, Benchmark
from hpex_hidet._ops._core.checks import DTYPE_NAMES

_LARGEST_COPY = 1 << 30  # far beyond any cache, so a larger one has the same rate
_LINEARS: list[Callable[..., Tensor]] = [torch.nn.functional.linear, functional.linear]


@dataclass(frozen=True)
class Yardstick:
    name: str
    unit: str
    calls: Sequence[Call]
    own_work: int
    case_work: int

    def limit(self, timing: Timing) -> Limit:
        return Limit(self.name, self.unit, self.own_work / timing.median, self.case_work)


def _copy(bytes_moved: int, device: torch.device, copies: int) -> Yardstick:
    """Half the bytes are read and half written, into a new tensor as an op's are."""
    sources = [torch.rand(min(bytes_moved, _LARGEST_COPY) // 8, device=device) for _ in range(copies)]
    return Yardstick("copy", "B", [source.clone for source in sources], 2 * sources[0].nbytes, bytes_moved)


def _quickest(calls: Sequence[Call]) -> int:
    for call in calls:
        call()  # ours may compile
    timings = race({str(number): [call] for number, call in enumerate(calls)}, Rules(clocks.wall_time, seconds=0.2))
    return int(min(timings, key=lambda name: timings[name].median))


def read(bytes_read: int, device: torch.device) -> Yardstick:
    """By whichever is quickest of a sum, torch's product with a vector, and ours."""
    matrix = torch.ones(_LARGEST_COPY // 4 // 1024, 1024, device=device)
    calls: list[Call] = [matrix.sum, *(functools.partial(linear, matrix[0], matrix) for linear in _LINEARS)]
    return Yardstick("read", "B", [calls[_quickest(calls)]], matrix.nbytes, bytes_read)


def _product(linear: Callable[..., Tensor], size: int, dtype: torch.dtype, device: torch.device) -> Call:
    return functools.partial(linear, *torch.randn(2, size, size, device=device).to(dtype))


@functools.cache
def _quickest_on_cpu(dtype: torch.dtype) -> tuple[Callable[..., Tensor], torch.dtype]:
    """Torch's or ours. A CPU with no 16-bit arithmetic does better to widen, as a good kernel would."""
    ways = list(itertools.product(_LINEARS, {dtype, torch.float32} & DTYPE_NAMES.keys()))
    return ways[_quickest([_product(linear, 512, own, torch.device("cpu")) for linear, own in ways])]


def matmul(flops: int, dtype: torch.dtype, device: torch.device) -> Yardstick:
    size = 4096 if device.type == "cuda" else 1536
    linear, dtype = (torch.nn.functional.linear, dtype) if device.type == "cuda" else _quickest_on_cpu(dtype)
    return Yardstick(
        f"{SHORT_NAMES[dtype]} matmul", "FLOP", [_product(linear, size, dtype, device)], 2 * size**3, flops
    )


def yardstick(benchmark: Benchmark, dtype: torch.dtype, device: torch.device, copies: int) -> Yardstick | None:
    if benchmark.flops:
        return matmul(benchmark.flops, dtype, device)
    return _copy(benchmark.bytes_moved, device, copies) if benchmark.bytes_moved else None
