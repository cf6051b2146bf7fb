import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.int4 import reference
from hpex_hidet.gaudi._operators.int4 import convert_from_int4, convert_from_uint4

fp32, bf16, fp16 = DTYPES

Zeros = Literal["no", "packed", "unpacked"]


def packed(make: Inputs, *shape: int) -> Tensor:
    """Random values of the given unpacked shape."""
    return (make.integers(*shape[:-1], shape[-1] // 8, below=2**32) - 2**31).int()


def sample(
    shape: tuple[int, ...], group: int, dtype: torch.dtype, zeros: Zeros, signed: bool, name: str = ""
) -> Sample:
    def arguments(make: Inputs) -> tuple[Any, ...]:
        grouped = (*shape[:-2], shape[-2] // group, shape[-1])
        zero_point = packed(make, *grouped) if zeros == "packed" else make.normal(*grouped, dtype=dtype, scale=4)
        return packed(make, *shape), make.normal(*grouped, dtype=dtype), None if zeros == "no" else zero_point, dtype

    def plain(input: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        return reference.dequantize(input, scale, zero_point, signed, out_dtype)

    kind, function = ("int4", convert_from_int4) if signed else ("uint4", convert_from_uint4)
    label = f"{name} {kind} {list(shape)} to {SHORT_NAMES[dtype]}, groups of {group}, {zeros} zero point".strip()
    return Sample(label, function, plain, arguments, is_exact=True)


SAMPLES = [
    sample((6, 24), 3, bf16, "packed", signed=False),
    sample((256, 2120), 128, bf16, "packed", signed=False),
    sample((3, 37, 40), 37, fp16, "packed", signed=True),
    sample((9, 72), 1, fp32, "unpacked", signed=True),
    sample((64, 136), 32, bf16, "no", signed=True),
]


def _with(position: int, change: Callable[[Any], Any]) -> Callable[[Inputs], list[Any]]:
    return lambda make: [change(x) if i == position else x for i, x in enumerate(SAMPLES[0].arguments(make))]


BAD_CALLS = [
    BadCall(label, convert_from_uint4, _with(position, change), error, message)
    for label, position, change, error, message in (
        ("bytes", 0, Tensor.byte, TypeError, "input must have dtype torch.int32, got torch.uint8"),
        ("a scalar", 0, lambda x: x[0, 0], ValueError, "input must have at least one axis"),
        ("unequal groups", 0, lambda x: x[1:], ValueError, r"scale must have .*\[5, 24\].* got \[2, 24\]"),
        ("no groups", 1, lambda x: x[:0], ValueError, r"scale must have .* got \[0, 24\]"),
        ("narrow scale", 1, lambda x: x[:, :3], ValueError, r"scale must have .* got \[2, 3\]"),
        ("scale's dtype", 1, Tensor.int, TypeError, "scale must have dtype"),
        ("gradient", 1, Tensor.requires_grad_, RuntimeError, "scale requires a gradient"),
        ("zero point's rows", 2, lambda x: x[1:], ValueError, r"zero_point must have shape \[2, 3\], got \[1, 3\]"),
        ("zero point's width", 2, Tensor.float, ValueError, r"zero_point must have shape \[2, 24\], got \[2, 3\]"),
        ("zero point's dtype", 2, Tensor.long, TypeError, "zero_point must have dtype"),
        ("out_dtype", 3, lambda _: torch.int8, TypeError, "out_dtype must be .* got torch.int8"),
    )
]


def _by_broadcasting(
    input: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype, signed: bool
) -> Tensor:
    """With a word's values on an axis of their own, and in the result's dtype throughout."""
    groups, shifts = len(scale), torch.arange(28, -1, -4, dtype=torch.int32, device=input.device)

    def unpacked(words: Tensor) -> Tensor:
        values = words.view(groups, -1, input.shape[1], 1) << shifts >> 28
        return (values if signed else values & 15).to(out_dtype)

    values = unpacked(input)
    if zero_point is not None:
        values = values - (
            zero_point.view(groups, 1, -1, 8) if zero_point.is_floating_point() else unpacked(zero_point)
        )
    return (values * scale.view(groups, 1, -1, 8)).view(len(input), -1)


def _benchmark(
    name: str, shape: tuple[int, int], group: int, dtype: torch.dtype, zeros: Zeros, signed: bool
) -> Benchmark:
    case = sample(shape, group, dtype, zeros, signed, name)

    def peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
        plain = functools.partial(_by_broadcasting, signed=signed)
        return {"eager": plain, "torch.compile": compiled(plain)}

    group_bytes = dtype.itemsize + {"no": 0, "packed": 0.5, "unpacked": dtype.itemsize}[zeros]
    return Benchmark(
        "4-bit weights", case, peers, int(shape[0] * shape[1] * (0.5 + dtype.itemsize + group_bytes / group))
    )


def _benchmarks(device: torch.device) -> list[Benchmark]:
    return [
        _benchmark("Llama-3 keys", (4096, 1024), 128, bf16, "packed", signed=False),
        _benchmark("Llama-3 queries", (4096, 4096), 128, bf16, "packed", signed=False),
        _benchmark("Llama-2 MLP", (4096, 11008), 128, fp16, "packed", signed=False),
        _benchmark("Qwen2 MLP", (8960, 1536), 32, bf16, "no", signed=True),
        _benchmark("GPT-2 MLP", (768, 3072), 1, fp32, "unpacked", signed=True),
    ]


CASES = Cases("int4", SAMPLES, BAD_CALLS, _benchmarks)
