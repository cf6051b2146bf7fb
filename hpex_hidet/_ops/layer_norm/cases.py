from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample, both_passes
from hpex_hidet._cases.peers import compiled

fp32, bf16, fp16 = DTYPES


def fused(x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, residual=residual)


def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None) -> Any:
    summed = x if residual is None else x + residual
    # Torch's own refuses most mixtures of dtypes.
    dtype = torch.promote_types(summed.dtype, fp32)
    weight, bias = (None if parameter is None else parameter.to(dtype) for parameter in (weight, bias))
    y = torch.layer_norm(summed.to(dtype), x.shape[-1:], weight, bias).to(summed.dtype)
    return y if residual is None else (y, summed)


def sample(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    parameters: torch.dtype | None = None,
    residual: torch.dtype | None = None,
    name: str = "",
) -> Sample:
    def arguments(make: Inputs) -> list[Tensor]:
        x = make.normal(*shape, dtype=dtype, scale=3) + 2
        weight, bias = (make.normal(shape[-1], dtype=parameters or dtype) for _ in range(2))
        return [x, weight, bias, *([make.normal(*shape, dtype=residual)] if residual else [])]

    words = [f"{name} {list(shape)} {SHORT_NAMES[dtype]}".strip()]
    words += [f"{SHORT_NAMES[own]} {role}" for role, own in (("parameters", parameters), ("residual", residual)) if own]
    return Sample(", ".join(words), fused, plain, arguments, gradients=range(4 if residual else 3))


SAMPLES = [
    sample((3, 19, 768), fp32),
    sample((70, 64), bf16, residual=bf16),
    sample((9, 111), fp16, fp32, residual=fp32),
    Sample(
        "two axes and no parameters",
        functional.layer_norm,
        torch.nn.functional.layer_norm,
        lambda make: (make.normal(6, 4, 24), (4, 24)),
        gradients=(0,),
    ),
]


def _bad(label: str, keywords: Callable[[Inputs], dict[str, Any]], error: type[Exception], message: str) -> BadCall:
    def arguments(make: Inputs) -> list[dict[str, Any]]:
        return [{"input": make.normal(2, 8), "normalized_shape": (8,)} | keywords(make)]

    return BadCall(label, lambda named: functional.layer_norm(**named), arguments, error, message)


BAD_CALLS = [
    _bad("integers", lambda m: {"input": m.integers(2, 8, below=9)}, TypeError, "input must have dtype.*int64"),
    _bad("wrong axes", lambda m: {"normalized_shape": (2,)}, ValueError, "normalized_shape must be the last axes"),
    _bad("short weight", lambda m: {"weight": m.normal(7)}, ValueError, r"weight must have shape \[8\], got \[7\]"),
    _bad("number as bias", lambda m: {"bias": 1e-5}, TypeError, "bias must be a tensor, got float"),
    _bad("bias elsewhere", lambda m: {"bias": m.normal(8).to("meta")}, ValueError, "bias.*got meta"),
    _bad("no eps", lambda m: {"eps": None}, TypeError, "eps must be a number, got NoneType"),
    _bad("short residual", lambda m: {"residual": m.normal(8)}, ValueError, r"residual.*\[2, 8\], got \[8\]"),
    _bad("integer residual", lambda m: {"residual": m.integers(2, 8, below=9)}, TypeError, "residual.*int64"),
]


def _torch_op(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Any:
    summed = x if residual is None else x + residual
    y = torch.nn.functional.layer_norm(summed, weight.shape, weight, bias)
    return y if residual is None else (y, summed)


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"F.layer_norm": _torch_op, "torch.compile": compiled(_torch_op)}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    tokens = 16384 if device.type == "cuda" else 2048
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, width in {"GPT-2": 768, "Pythia-6.9B": 4096}.items():
            make, size = partial(sample, (tokens, width), dtype, name=name), tokens * width * dtype.itemsize
            for case, tensors in ((make(), 2), (make(residual=dtype), 4)):
                benchmarks.append(Benchmark("LayerNorm forward", replace(case, gradients=()), _peers, tensors * size))
            benchmarks.append(Benchmark("LayerNorm backward", make(), _peers, 3 * size))
    return benchmarks


def _with_shape(x: Tensor) -> None:
    both_passes(fused, (x, x.new_empty(x.shape[-1]), x.new_empty(x.shape[-1])), (0, 1, 2))


CASES = Cases("layer_norm", SAMPLES, BAD_CALLS, _benchmarks, with_shape=_with_shape)
