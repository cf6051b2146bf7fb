import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from _hpex_kernels.gemm.problem import SHORT_SUM_ERROR
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Hopper, Inputs, Sample, compute_bound
from hpex_hidet._ops.fp8_gemm import reference
from hpex_hidet.gaudi._operators.fp8_gemm import fp8_gemm_v2

fp32, bf16, fp16 = DTYPES
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
_FORMAT_NAMES = {e4m3: "e4m3", e5m2: "e5m2"}

Scales = Literal["tensor", "row and column"]


def _plain(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Tensor,
    B_scale_inv: Tensor,
    bias: Tensor | None,
    accumulate: bool,
) -> Tensor:
    a, b = A.mT if trans_A else A, B.mT if trans_B else B
    return reference.gemm(a, b, A_scale_inv, B_scale_inv, bias, D if accumulate else None, 1.0, out_dtype)


def sample(
    sizes: tuple[int, int, int],
    layout: str = "NT",
    formats: tuple[torch.dtype, torch.dtype] = (e4m3, e4m3),
    dtype: torch.dtype = bf16,
    *,
    batches: tuple[Sequence[int], Sequence[int]] = ((), ()),
    scales: Scales = "tensor",
    has_bias: bool = False,
    accumulate: bool = False,
    name: str = "",
) -> Sample:
    """`sizes` are the rows, the depth and the columns. `layout` has a T for each operand that is stored transposed."""
    (rows, depth, columns), (trans_a, trans_b) = sizes, (letter == "T" for letter in layout)
    a_shape = *batches[0], *((depth, rows) if trans_a else (rows, depth))
    b_shape = *batches[1], *((columns, depth) if trans_b else (depth, columns))

    def arguments(make: Inputs) -> tuple[Any, ...]:
        a, b = make.normal(*a_shape, dtype=formats[0], scale=4), make.normal(*b_shape, dtype=formats[1], scale=4)
        scale_shapes = ((), ()) if scales == "tensor" else ((rows, 1), (columns,))
        a_scale, b_scale = ((make.normal(*shape).abs() + 1) / 8 / depth**0.25 for shape in scale_shapes)
        addend = make.normal(*torch.broadcast_shapes(*batches), rows, columns, dtype=dtype) if accumulate else None
        bias = make.normal(columns, dtype=dtype) if has_bias else None
        return a, trans_a, b, trans_b, addend, dtype, a_scale, b_scale, bias, accumulate

    a_words = f"{[*batches[0], rows, depth]} {_FORMAT_NAMES[formats[0]]}"
    b_words = f"{[*batches[1], depth, columns]} {_FORMAT_NAMES[formats[1]]}"
    extras = [f"{scales} scales"] * (scales != "tensor") + ["bias"] * has_bias + ["accumulating"] * accumulate
    label = ", ".join([f"{name} {a_words} x {b_words} to {SHORT_NAMES[dtype]}".strip(), layout, *extras])
    return Sample(label, fp8_gemm_v2, _plain, arguments, slack=SHORT_SUM_ERROR if dtype is fp32 else 0.0)


SAMPLES = [
    sample((3, 48, 24), has_bias=True),
    sample((200, 528, 264), scales="row and column", has_bias=True),
    sample((13, 4208, 56), scales="row and column", has_bias=True),  # CUDA splits its depth
    sample((67, 133, 45), "TN", (e5m2, e4m3), fp32, batches=((2, 1), (3,)), accumulate=True),
]


def _with(position: int, change: Callable[[Any], Any]) -> Callable[[Inputs], list[Any]]:
    def arguments(make: Inputs) -> list[Any]:
        return [change(x) if i == position else x for i, x in enumerate([*SAMPLES[0].arguments(make), None])]

    return arguments


BAD_CALLS = [
    BadCall(label, fp8_gemm_v2, _with(position, change), error, message)
    for label, position, change, error, message in (
        ("A's dtype", 0, Tensor.float, TypeError, "A must have dtype torch.float8_e4m3fn or .* got torch.float32"),
        ("a scalar", 0, lambda x: x[0, 0], ValueError, "A must have at least one axis"),
        ("too many rows", 0, lambda x: x.expand(2**29, 3, 48), ValueError, r"at most 2\*\*30 rows in all"),
        ("a list", 2, Tensor.tolist, TypeError, "B must be a tensor, got list"),
        ("depths", 3, lambda _: False, ValueError, r"B must have a row for each column .* \[3, 48\] times \[24, 48\]"),
        ("out_dtype", 5, lambda _: torch.int32, TypeError, "out_dtype must be .* got torch.int32"),
        ("scale's dtype", 6, Tensor.int, TypeError, "A_scale_inv must have dtype"),
        ("huge scale", 6, lambda _: 1e39, ValueError, "A_scale_inv must fit in float32"),
        ("scale's shape", 7, lambda x: x.expand(3), ValueError, r"B_scale_inv must broadcast to \[3, 24\], got \[3\]"),
        ("bias's shape", 8, lambda x: x.expand(2, 3, 24), ValueError, r"bias must broadcast to \[3, 24\]"),
        ("nothing to add to", 9, lambda _: True, RuntimeError, "D must be a tensor when accumulate is True"),
        ("B_scale_shape", 10, lambda _: [3, 1], RuntimeError, r"B_scale_shape must have .* 1, got \[3, 1\]"),
    )
]


def _peer(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives `multiply(a, b, a_scale, b_scale, bias, out_dtype)` the operator's arguments."""

    def peer(A: Tensor, trans_A: bool, B: Tensor, trans_B: bool, D: Tensor, out_dtype: torch.dtype, *rest: Any) -> Any:
        *terms, accumulate = rest
        result = multiply(A.mT if trans_A else A, B.mT if trans_B else B, *terms, out_dtype)
        return result.add_(D) if accumulate else result

    return peer


def _scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    if a.is_cuda:  # cuBLAS takes only operands that are dense along the depth
        a, b = a.contiguous(), b.mT.contiguous().mT
    return torch._scaled_mm(a, b, a_scale, b_scale[None] if b_scale.dim() else b_scale, bias, out_dtype=dtype)


def _upcast(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """To the dtype whose matmul is fastest there."""
    wide = bf16 if a.is_cuda or torch.cpu._is_avx512_bf16_supported() else fp32
    result = (a.to(wide) @ b.to(wide)).mul_(a_scale * b_scale)
    return (result if bias is None else result.add_(bias)).to(dtype)


def _unquantised() -> Callable[..., Tensor]:
    """What a model without FP8 runs. Its operands are made once, and hold the scales."""
    made: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, _: Any) -> Tensor:
        if (key := (a.data_ptr(), b.data_ptr())) not in made:
            made[key] = (a.float() * a_scale).to(bf16), (b.float() * b_scale).to(bf16).mT
        return torch.nn.functional.linear(*made[key], bias)

    return multiply


def _benchmark(group: str, name: str, sizes: tuple[int, int, int], *arguments: Any, **options: Any) -> Benchmark:
    (rows, depth, columns), case = sizes, sample(sizes, *arguments, name=name, **options)

    def peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
        ways: dict[str, Callable[..., Tensor]] = {"torch._scaled_mm": _scaled_mm, "upcast, matmul": _upcast}
        if rows <= 8:
            ways["bf16 matmul"] = _unquantised()
        return {way: _peer(multiply) for way, multiply in ways.items()}

    bytes_moved = depth * (rows + columns) + 2 * rows * columns
    return Benchmark(group, case, peers, bytes_moved, flops=0 if rows <= 8 else 2 * math.prod(sizes))


def _benchmarks(device: torch.device) -> list[Benchmark]:
    tokens, (width, hidden) = (4096, (4096, 14336)) if device.type == "cuda" else (512, (768, 3072))
    model, decoding, many = "Llama-3" if device.type == "cuda" else "GPT-2", "FP8 GEMM, up to 8 rows", "FP8 GEMM"
    return [
        _benchmark(decoding, "Llama-3 queries", (1, 4096, 4096)),
        _benchmark(decoding, "Llama-3 keys", (4, 4096, 1024), scales="row and column"),
        _benchmark(decoding, "Qwen2 MLP", (8, 1536, 8960)),
        _benchmark(many, "Llama-3 queries", (64, 4096, 4096)),
        _benchmark(many, f"{model} MLP", (tokens, width, hidden), has_bias=True),
        _benchmark(many, f"{model} MLP", (tokens, hidden, width), scales="row and column"),
        _benchmark(many, f"{model} input gradient", (tokens, hidden, width), "NN", (e5m2, e5m2)),
        _benchmark(many, f"{model} weight gradient", (hidden, tokens, width), "TN", (e5m2, e4m3)),
    ]


_SCALED = sample((200, 528, 264), scales="row and column", has_bias=True)
_HOPPER = Hopper(
    "FP8 GEMM",
    "fp8_gemm",
    [
        sample((64, 128, 64)),
        _SCALED,
        sample((40, 4208, 56), name="split"),
        sample((70, 144, 48), "NT", (e5m2, e4m3), fp32, batches=((2, 1), (3,)), accumulate=True),
        _SCALED.expanded("one row of each operand", {0: 0, 2: 0}),
    ],
    [
        sample((2100, 1040, 4104), has_bias=True),
        sample((2100, 8192, 4104), "NT", (e4m3, e5m2), fp32, scales="row and column", accumulate=True),
    ],
    compute_bound(_benchmarks),
)

CASES = Cases("fp8_gemm", SAMPLES, BAD_CALLS, _benchmarks, hopper=_HOPPER)
