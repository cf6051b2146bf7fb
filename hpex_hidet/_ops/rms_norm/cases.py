from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample, both_passes
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.rms_norm import reference
from hpex_hidet.normalization import FusedRMSNorm

EPS = 1e-6
fp32, bf16, fp16 = DTYPES


def fused(x: Tensor, gamma: Tensor) -> Tensor:
    result: Tensor = FusedRMSNorm.apply(x, gamma, EPS)
    return result


def plain(x: Tensor, gamma: Tensor) -> Tensor:
    return reference.forward(x, gamma, EPS, torch.promote_types(x.dtype, gamma.dtype))


def _dense(make: Inputs, shape: tuple[int, ...], dtype: torch.dtype, gamma: torch.dtype) -> tuple[Tensor, Tensor]:
    return make.normal(*shape, dtype=dtype, scale=3), make.normal(shape[-1], dtype=gamma)


def sample(shape: tuple[int, ...], dtype: torch.dtype, gamma: torch.dtype | None = None, name: str = "") -> Sample:
    dtypes = SHORT_NAMES[dtype] + (f" with {SHORT_NAMES[gamma]} gamma" if gamma else "")
    arguments = partial(_dense, shape=shape, dtype=dtype, gamma=gamma or dtype)
    return Sample(f"{name} {list(shape)} {dtypes}".strip(), fused, plain, arguments, gradients=(0, 1))


def with_residual(shape: tuple[int, ...], dtype: torch.dtype, residual: torch.dtype, name: str = "") -> Sample:
    def ours(x: Tensor, gamma: Tensor, added: Tensor) -> Any:
        return functional.rms_norm(x, gamma.shape, gamma, EPS, residual=added)

    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        return *_dense(make, shape, dtype, dtype), make.normal(*shape, dtype=residual)

    label = f"{name} {list(shape)} {SHORT_NAMES[dtype]}, {SHORT_NAMES[residual]} residual".strip()
    return Sample(label, ours, _added_first, arguments, gradients=(0, 1, 2))


def _added_first(x: Tensor, gamma: Tensor, residual: Tensor) -> Any:
    summed = x + residual
    return reference.forward(summed, gamma, EPS, summed.dtype), summed


SAMPLES = [
    *(sample((3, 19, 576), dtype) for dtype in DTYPES),
    sample((3, 1025), fp32),
    sample((70, 64), bf16),
    sample((5, 3584), fp16),
    sample((2, 40000), bf16),
    sample((9, 111), bf16, fp32),
    sample((9, 256), fp16, bf16),
    Sample(
        "heads sliced from a fused projection",
        fused,
        plain,
        lambda make: (make.normal(2, 5, 3, 4, 64, dtype=bf16)[:, :, 1].transpose(1, 2), make.normal(64, dtype=bf16)),
        gradients=(0, 1),
    ),
    Sample(
        "misaligned",
        fused,
        plain,
        lambda make: (make.misaligned(4, 256, dtype=bf16), make.misaligned(256, dtype=bf16)),
        gradients=(0, 1),
    ),
    Sample(
        "functional, two axes and no weight",
        functional.rms_norm,
        torch.nn.functional.rms_norm,
        lambda make: (make.normal(6, 4, 24), (4, 24), None, EPS),
        gradients=(0,),
    ),
    with_residual((70, 64), bf16, bf16),
]


def _bad(
    label: str, arguments: Callable[[Inputs], tuple[object, ...]], error: type[Exception], message: str
) -> BadCall:
    return BadCall(label, FusedRMSNorm.apply, arguments, error, message)


BAD_CALLS = [
    _bad("integer input", lambda m: (m.integers(2, 8, below=9), m.normal(8), EPS), TypeError, "data_in.*int64"),
    _bad("integer gamma", lambda m: (m.normal(2, 8), m.integers(8, below=9), EPS), TypeError, "gamma.*int64"),
    _bad("list", lambda m: ([1.0], m.normal(1), EPS), TypeError, "data_in must be a tensor, got list"),
    _bad("sparse", lambda m: (m.normal(2, 8).to_sparse(), m.normal(8), EPS), TypeError, "data_in must be a dense"),
    _bad("scalar", lambda m: (m.normal(), m.normal(1), EPS), ValueError, "data_in.* at least one axis"),
    _bad("short gamma", lambda m: (m.normal(2, 8), m.normal(7), EPS), ValueError, r"gamma.*\[8\], got \[7\]"),
    _bad("gamma elsewhere", lambda m: (m.normal(2, 8), m.normal(8).to("meta"), EPS), ValueError, "gamma.*got meta"),
    _bad("no eps", lambda m: (m.normal(2, 8), m.normal(8), None), TypeError, "eps must be a number, got NoneType"),
    _bad("huge eps", lambda m: (m.normal(2, 8), m.normal(8), 1e300), ValueError, "eps must fit in float32"),
    BadCall("wrong axes", functional.rms_norm, lambda m: (m.normal(2, 8), (2,)), ValueError, "normalized_shape"),
    BadCall("bare size", functional.rms_norm, lambda m: (m.normal(2, 8), 8), TypeError, "normalized_shape"),
]


def _torch_op(x: Tensor, gamma: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, gamma.shape, gamma, EPS)


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"eager": plain, "F.rms_norm": _torch_op, "torch.compile": compiled(plain)}


def _residual_peers(device: torch.device) -> dict[str, Callable[..., Any]]:
    def in_torch(x: Tensor, gamma: Tensor, residual: Tensor) -> Any:
        return _torch_op(summed := x + residual, gamma), summed

    return {"F.rms_norm": in_torch, "torch.compile": compiled(_added_first)}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    tokens = 16384 if device.type == "cuda" else 2048
    shapes = {"SmolLM2": (tokens, 576), "Llama-3-8B": (tokens, 4096), "Qwen3 heads": (tokens, 16, 128)}
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, shape in shapes.items():
            case, size = sample(shape, dtype, name=name), torch.Size(shape).numel() * dtype.itemsize
            benchmarks.append(Benchmark("RMSNorm forward", replace(case, gradients=()), _peers, 2 * size))
            benchmarks.append(Benchmark("RMSNorm backward", case, _peers, 3 * size))
        case = replace(with_residual((tokens, 576), dtype, dtype, "SmolLM2"), gradients=())
        benchmarks.append(
            Benchmark("RMSNorm with a residual", case, _residual_peers, 4 * tokens * 576 * dtype.itemsize)
        )
    return benchmarks


def _host_calls() -> list[Benchmark]:
    """One token of a small model."""
    width, eps = 576, 1e-6

    def arguments(make: Inputs) -> tuple[Tensor, Tensor]:
        return make.normal(1, 1, width, dtype=torch.bfloat16), make.normal(width, dtype=torch.bfloat16)

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, (width,), weight, eps)

    doors = {
        "functional.rms_norm": lambda x, weight: functional.rms_norm(x, (width,), weight, eps),
        "FusedRMSNorm.apply": lambda x, weight: FusedRMSNorm.apply(x, weight, eps),
    }
    samples = [Sample(f"{name} [1, 1, {width}] bf16", door, eager, arguments) for name, door in doors.items()]
    return [Benchmark("Host time of one call", sample, lambda device: {"F.rms_norm": eager}) for sample in samples]


def _with_shape(x: Tensor) -> None:
    both_passes(functional.rms_norm, (x, x.shape[-1:], x.new_empty(x.shape[-1]), 1e-6), (0, 2))


CASES = Cases("rms_norm", SAMPLES, BAD_CALLS, _benchmarks, with_shape=_with_shape, host_benchmarks=_host_calls)
