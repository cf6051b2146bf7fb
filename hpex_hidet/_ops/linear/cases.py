import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample

fp32, bf16, fp16 = DTYPES


def sample(
    leading: Sequence[int],
    depth: int,
    columns: int,
    dtype: torch.dtype,
    *,
    has_bias: bool = False,
    trains: bool = True,
    name: str = "",
) -> Sample:
    def arguments(make: Inputs) -> list[Tensor | None]:
        weight = make.normal(columns, depth, dtype=dtype, scale=depth**-0.5)
        return [
            make.normal(*leading, depth, dtype=dtype),
            weight,
            make.normal(columns, dtype=dtype) if has_bias else None,
        ]

    label = f"{name} {[*leading, depth]} to {columns} {SHORT_NAMES[dtype]}".strip() + ", bias" * has_bias
    gradients = range(2 + has_bias) if trains else ()
    return Sample(label, functional.linear, torch.nn.functional.linear, arguments, tuple(gradients))


SAMPLES = [
    sample([3], 48, 24, bf16, has_bias=True, trains=False),
    sample([2, 37], 136, 72, bf16, has_bias=True),
    sample([67], 133, 45, fp32),
    sample([13], 2104, 56, fp16, trains=False),  # CUDA splits its depth
]


def _with(position: int, change: Callable[[Any], Any]) -> Callable[[Inputs], list[Any]]:
    return lambda make: [change(x) if i == position else x for i, x in enumerate(SAMPLES[0].arguments(make))]


BAD_CALLS = [
    BadCall(label, functional.linear, _with(position, change), error, message)
    for label, position, change, error, message in (
        ("integers", 0, Tensor.int, TypeError, "input must have dtype .* got torch.int32"),
        ("a scalar", 0, lambda x: x[0, 0], ValueError, "input must have at least one axis"),
        ("too many rows", 0, lambda x: x.expand(2**29, 3, 48), ValueError, r"at most 2\*\*30 rows"),
        ("a list", 1, Tensor.tolist, TypeError, "weight must be a tensor, got list"),
        ("weight's dtype", 1, Tensor.float, TypeError, "weight must have dtype torch.bfloat16, got torch.float32"),
        ("depths", 1, Tensor.t, ValueError, r"weight must be a matrix with 48 columns .* got \[48, 24\]"),
        ("weight's axes", 1, lambda x: x[None], ValueError, r"weight must be a matrix .* got \[1, 24, 48\]"),
        ("bias's dtype", 2, Tensor.float, TypeError, "bias must have dtype torch.bfloat16, got torch.float32"),
        ("bias's shape", 2, lambda x: x[:5], ValueError, r"bias must broadcast to \[3, 24\], got \[5\]"),
    )
]


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"eager": torch.nn.functional.linear}


def _benchmark(name: str, rows: int, depth: int, columns: int, dtype: torch.dtype, trains: bool = False) -> Benchmark:
    case, passes = sample([rows], depth, columns, dtype, trains=trains, name=name), 2 if trains else 1
    bytes_moved = passes * (depth * (rows + columns) + rows * columns) * dtype.itemsize
    if rows <= 8:
        return Benchmark("Linear, up to 8 rows", case, _peers, bytes_moved)
    group = "Linear backward" if trains else "Linear"
    return Benchmark(group, case, _peers, bytes_moved, flops=2 * passes * math.prod((rows, depth, columns)))


def _benchmarks(device: torch.device) -> list[Benchmark]:
    model, tokens, width, inner = (
        ("Llama-3", 4096, 4096, 14336) if device.type == "cuda" else ("SmolLM2", 1024, 576, 1536)
    )
    return [
        case
        for dtype in (fp32, bf16)
        for case in (
            _benchmark("Llama-3 queries", 1, 4096, 4096, dtype),
            _benchmark("Qwen2 MLP", 8, 1536, 8960, dtype),
            _benchmark(f"{model} MLP", tokens, width, inner, dtype),
            _benchmark(f"{model} MLP", tokens, inner, width, dtype),
            _benchmark(f"{model} MLP", tokens, width, inner, dtype, trains=True),
        )
    ]


def _host_benchmarks() -> list[Benchmark]:
    return [Benchmark("Linear", sample([1], 64, 64, fp32, trains=False), _peers)]


CASES = Cases("linear", SAMPLES, BAD_CALLS, _benchmarks, host_benchmarks=_host_benchmarks)
