import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._ops.quantized_linear import packing, reference

fp32, bf16, fp16 = DTYPES


def _layer(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out_features: int, depth: int) -> Tensor:
    return functional.quantized_linear(input, functional.QuantizedWeight(codes, scales, out_features, depth), bias)


def _plain(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out_features: int, depth: int) -> Tensor:
    return reference.quantized_linear(input, codes, scales, bias, out_features)


def sample(
    leading: Sequence[int],
    depth: int,
    columns: int,
    dtype: torch.dtype,
    bits: int,
    has_bias: bool = False,
    name: str = "",
) -> Sample:
    """The codes are random, in the padding too."""

    def arguments(make: Inputs) -> list[Any]:
        codes_shape, scales_shape = packing.shapes(columns, depth, bits)
        return [
            make.normal(*leading, depth, dtype=dtype),
            (make.integers(*codes_shape, below=2**32) - 2**31).int(),
            make.normal(*scales_shape, dtype=bf16, scale=2 ** (2 - bits) * max(depth, 1) ** -0.5),
            make.normal(columns, dtype=dtype) if has_bias else None,
            columns,
            depth,
        ]

    label = f"{name} {[*leading, depth]} to {columns} {SHORT_NAMES[dtype]}, int{bits}".strip() + ", bias" * has_bias
    return Sample(label, _layer, _plain, arguments)


SAMPLES = [
    sample([3], 64, 24, bf16, 4, has_bias=True),
    sample([1], 576, 200, bf16, 8),
    sample([2, 19], 133, 45, fp32, 4),
    sample([37], 168, 72, fp16, 8, has_bias=True),
]


def _with(position: int, change: Callable[[Any], Any]) -> Callable[[Inputs], list[Any]]:
    return lambda make: [change(x) if i == position else x for i, x in enumerate(SAMPLES[0].arguments(make))]


BAD_CALLS = [
    BadCall(label, _layer, _with(position, change), error, message)
    for label, position, change, error, message in (
        ("integers", 0, Tensor.int, TypeError, "input must have dtype .* got torch.int32"),
        ("depths", 0, lambda x: x[:, 1:], ValueError, r"input must have a last axis of 64 .* got \[3, 63\]"),
        ("too many rows", 0, lambda x: x.expand(2**29, 3, 64), ValueError, r"at most 2\*\*30 rows"),
        ("codes' dtype", 1, Tensor.long, TypeError, "codes must have dtype torch.int32, got torch.int64"),
        ("three bits", 1, lambda x: x[:, :, 1:], ValueError, r"codes must have four axes.* got \[2, 2, 3, 16\]"),
        ("scales' dtype", 2, Tensor.float, TypeError, "scales must have dtype torch.bfloat16, got torch.float32"),
        ("scales' shape", 2, lambda x: x[1:], ValueError, r"scales must have shape \[2, 2, 16\], got \[1, 2, 16\]"),
        ("bias's dtype", 3, Tensor.float, TypeError, "bias must have dtype torch.bfloat16, got torch.float32"),
        ("bias's shape", 3, lambda x: x[:5], ValueError, r"bias must have shape \[24\], got \[5\]"),
        ("too many outputs", 4, lambda _: 33, ValueError, r"codes must have shape \[3, 2, 4, 16\]"),
    )
]


def _on_wide_weights(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What the layer took before it was quantised. The weight is widened once, in the call that is not timed."""
    kept: dict[Tensor, Tensor] = {}

    def layer(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, *features: int) -> Tensor:
        if codes not in kept:
            weight = functional.QuantizedWeight(codes, scales, *features)
            kept[codes] = functional.dequantize_weight(weight, dtype=input.dtype)
        return linear(input, kept[codes], bias)

    return layer


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"eager, wide weights": _on_wide_weights(torch.nn.functional.linear)}


def _benchmark(name: str, rows: int, depth: int, columns: int, bits: int) -> Benchmark:
    case = sample([rows], depth, columns, bf16, bits, name=name)
    bytes_moved = int(depth * columns * (bits + 0.5) / 8) + 2 * rows * (depth + columns)
    if rows <= 8:
        return Benchmark("Small weights, up to 8 rows", case, _peers, bytes_moved)
    return Benchmark("Small weights", case, _peers, bytes_moved, flops=2 * math.prod((rows, depth, columns)))


def _benchmarks(device: torch.device) -> list[Benchmark]:
    return [
        case
        for bits in packing.BITS
        for case in (
            _benchmark("SmolLM2 head", 1, 576, 49152, bits),
            _benchmark("Llama-3.2 MLP", 1, 8192, 2048, bits),
            _benchmark("Qwen2 MLP", 8, 1536, 8960, bits),
            _benchmark("SmolLM2 MLP", 512, 576, 1536, bits),
        )
    ]


CASES = Cases("quantized_linear", SAMPLES, BAD_CALLS, _benchmarks)
