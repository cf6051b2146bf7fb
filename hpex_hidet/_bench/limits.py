"""What the hardware can do at best: a copy for a case that moves bytes, a large matmul for one that computes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hpex_hidet._bench import clocks
from hpex_hidet._bench.clocks import Call
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Limit, Timing
from hpex_hidet._cases.case import SHORT_NAMES, Benchmark

_LARGEST_COPY = 1 << 30  # far beyond any cache, so a larger one has the same rate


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


def _product(size: int, dtype: torch.dtype, device: torch.device) -> Call:
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    return functools.partial(torch.mm, a, b.T)


@functools.cache
def _quicker_on_cpu(dtype: torch.dtype) -> torch.dtype:
    """A CPU with no 16-bit arithmetic does better to widen, as a good kernel would."""
    products = {"own": [_product(384, dtype, torch.device("cpu"))]}
    products["widened"] = [_product(384, torch.float32, torch.device("cpu"))]
    timings = race(products, Rules(clocks.host_time, seconds=0.1))
    return dtype if timings["own"].median < timings["widened"].median else torch.float32


def _matmul(flops: int, dtype: torch.dtype, device: torch.device) -> Yardstick:
    size, dtype = (4096, dtype) if device.type == "cuda" else (1536, _quicker_on_cpu(dtype))
    return Yardstick(f"{SHORT_NAMES[dtype]} matmul", "FLOP", [_product(size, dtype, device)], 2 * size**3, flops)


def yardstick(benchmark: Benchmark, dtype: torch.dtype, device: torch.device, copies: int) -> Yardstick | None:
    if benchmark.flops:
        return _matmul(benchmark.flops, dtype, device)
    return _copy(benchmark.bytes_moved, device, copies) if benchmark.bytes_moved else None
