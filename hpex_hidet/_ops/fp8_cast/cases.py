"""The casts, and the softmax and the sum that take or give 8-bit floats."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.fp8_cast import Copy, cast, reference
from hpex_hidet._ops.fp8_cast.fitted import fitted_cast_op
from hpex_hidet._ops.softmax import fp8_reference as fp8_softmax
from hpex_hidet.gaudi._operators.fp8_cast import cast_from_fp8, cast_to_fp8, cast_to_fp8_v2, softmax_fp8, sum_fp8

fp32, bf16, fp16 = DTYPES
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
_NAMES = {fp32: "fp32", bf16: "bf16", fp16: "fp16", e4m3: "e4m3", e5m2: "e5m2"}

Shape = tuple[int, ...]


def _scales(make: Inputs, *shape: int) -> Tensor:
    """Large enough that some products saturate, and no powers of two."""
    return make.normal(*shape).abs() * 40 + 130


def _codes(make: Inputs, *shape: int, dtype: torch.dtype = e4m3) -> Tensor:
    return make.normal(*shape, scale=3).to(dtype)


def _exactly(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return reference.to_fp8(reference.product(x, scale, 1.0, x.dtype is bf16), dtype)


def _as_users_write(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (x * scale.to(x.dtype)).clamp(-reference.LARGEST[dtype], reference.LARGEST[dtype]).to(dtype)


def _with_amax(x: Tensor, scale: Tensor, dtype: torch.dtype, to_fp8: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    return to_fp8(x, scale, dtype), x.abs().amax().float()


def _for_training(x: Tensor, scale: Tensor, second_scale: Tensor, to_fp8: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    return to_fp8(x, scale, e4m3), to_fp8(x, second_scale, e5m2).T.contiguous(), x.abs().amax().float()


def to_fp8(shape: Shape, source: torch.dtype, dtype: torch.dtype, scale_shape: Shape = ()) -> Sample:
    label = f"{list(shape)} {_NAMES[source]} to {_NAMES[dtype]} with amax"
    return Sample(
        label + (f", scales {list(scale_shape)}" if scale_shape else ""),
        lambda x, scale, dtype: cast_to_fp8_v2(x, scale, False, True, dtype),
        functools.partial(_with_amax, to_fp8=_exactly),
        lambda make: (make.normal(*shape, dtype=source), _scales(make, *scale_shape), dtype),
        is_exact=True,
    )


def hybrid(shape: Shape, source: torch.dtype) -> Sample:
    return Sample(
        f"{list(shape)} {_NAMES[source]} to e4m3 and transposed e5m2 with amax",
        lambda x, one, other: cast(x, Copy(e4m3, one), Copy(e5m2, other, plain=False, transposed=True), amax=True),
        functools.partial(_for_training, to_fp8=_exactly),
        lambda make: (make.normal(*shape, dtype=source), _scales(make), _scales(make) * 128),
        is_exact=True,
    )


def fitted(shape: Shape, source: torch.dtype) -> Sample:
    """The first scale saturates, and the second fits."""
    return Sample(
        f"{list(shape)} {_NAMES[source]} to e4m3 and e5m2 with scales that fit",
        lambda x, one, other: tuple(fitted_cast_op(x, one, other, None, False, 0)),
        lambda x, one, other: tuple(reference.fitted_cast(x, one, other, None, False, 0)),
        lambda make: (make.normal(*shape, dtype=source), _scales(make) * 4, _scales(make)),
        is_exact=True,
    )


def from_fp8(shape: Shape, source: torch.dtype, dtype: torch.dtype, scale_shape: Shape = ()) -> Sample:
    return Sample(
        f"{list(shape)} {_NAMES[source]} to {_NAMES[dtype]}" + (f", scales {list(scale_shape)}" if scale_shape else ""),
        cast_from_fp8,
        lambda x, scale, dtype: reference.cast_back(x, scale, 1.0, dtype),
        lambda make: (_codes(make, *shape, dtype=source), 1 / _scales(make, *scale_shape), dtype),
        is_exact=True,
    )


def softmax(shape: Shape, source: torch.dtype) -> Sample:
    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        mask = make.normal(*[1] * (len(shape) - 2), *shape[-2:], dtype=bf16)
        return _codes(make, *shape, dtype=source), _scales(make) / 200, _scales(make), mask

    return Sample(
        f"softmax {list(shape)} {_NAMES[source]} to e4m3, masked",
        lambda x, scale, gain, mask: softmax_fp8(x, -1, scale, gain, None, mask),
        lambda x, scale, gain, mask: fp8_softmax.forward(x, mask, scale, None, gain, 1.0, 1.0, e4m3),
        arguments,
    )


def total(shape: Shape, dim: int, dtype: torch.dtype) -> Sample:
    return Sample(
        f"sum {list(shape)} e4m3 along {dim} to {_NAMES[dtype]}",
        lambda x: sum_fp8(x, [dim], True, dtype),
        lambda x: reference.total(x, 1 << dim, dtype if x.itemsize == 1 else x.dtype),
        lambda make: (_codes(make, *shape),),
    )


SAMPLES = [
    to_fp8((3, 40), bf16, e4m3),
    to_fp8((5, 9, 1000), bf16, e4m3),
    to_fp8((2, 7, 61), fp32, e5m2, (7, 61)),
    hybrid((150, 584), bf16),
    fitted((41, 584), fp32),
    from_fp8((9, 144), e4m3, bf16, (9, 1)),
    softmax((2, 5, 208), e4m3),
    total((3, 50, 48), 1, fp32),
]


def _x(make: Inputs) -> Tensor:
    return make.normal(2, 8, dtype=bf16)


def _bad(label: str, call: Callable[[Tensor], Any], error: type[Exception], message: str) -> BadCall:
    return BadCall(label, call, lambda make: [_x(make)], error, message)


def _v2(x: Tensor, scale: Any = None, **keywords: Any) -> Any:
    return cast_to_fp8_v2(x, scale, **{"dtype": e4m3, **keywords})


BAD_CALLS = [
    _bad("no dtype", cast_to_fp8_v2, TypeError, "dtype must be .* got None"),
    _bad("integers", lambda x: _v2(x.int()), TypeError, "input must have dtype .* got torch.int32"),
    _bad("other format", lambda x: _v2(x.to(e5m2)), RuntimeError, "dtype must be that of an FP8 input"),
    _bad("amax of FP8", lambda x: _v2(x.to(e4m3), is_amax=True), RuntimeError, "is_amax must be False"),
    _bad("scale's shape", lambda x: _v2(x, x[:, 0]), ValueError, r"scale must broadcast to \[2, 8\], got \[2\]"),
    _bad("scale's dtype", lambda x: _v2(x, x.int()), TypeError, "scale must have dtype"),
    _bad("scale's type", lambda x: _v2(x, "2"), TypeError, "scale must be a number, got str"),
    _bad("scale_shape", lambda x: _v2(x, x[0], scale_shape=[2, 1]), RuntimeError, r"scale_shape .* 8, got \[2, 1\]"),
    _bad("out", lambda x: cast_to_fp8(x, None, False, x[0].to(e4m3), x), ValueError, "out must have shape"),
    _bad("amax", lambda x: cast_to_fp8(x, None, False, x.to(e4m3), x.float()), ValueError, "amax must have one"),
    _bad("back from bf16", lambda x: cast_from_fp8(x, None, fp32), TypeError, "input must have dtype"),
    _bad("back to FP8", lambda x: cast_from_fp8(x.to(e4m3), None, e5m2), TypeError, "out_dtype must be"),
    _bad("softmax of fp32", lambda x: softmax_fp8(x.float(), -1), RuntimeError, "input must have dtype"),
    _bad("softmax's axis", lambda x: softmax_fp8(x, 0), RuntimeError, "dim must be the last axis"),
    _bad("one scale", lambda x: softmax_fp8(x, -1, 2.0), RuntimeError, "must be given together"),
    _bad("unscaled FP8", lambda x: softmax_fp8(x.to(e4m3), -1), RuntimeError, "need input_scale"),
    _bad("unscaled mask", lambda x: softmax_fp8(x, -1, fused_add=x), RuntimeError, "need input_scale"),
    _bad("mask's rank", lambda x: softmax_fp8(x, -1, 1.0, 1.0, None, x[0]), RuntimeError, "fused_add must have as"),
    _bad("many scales", lambda x: softmax_fp8(x, -1, x, 1.0), ValueError, "input_scale must have one element"),
    _bad("sum of bf16", sum_fp8, TypeError, "self must have dtype"),
    _bad("sum's axis", lambda x: sum_fp8(x.to(e4m3), [2]), IndexError, "dim must be from -2 to 1"),
    _bad("an axis twice", lambda x: sum_fp8(x.to(e4m3), [1, -1]), ValueError, "dim must name each axis"),
]


def _benchmark(group: str, sample: Sample, plain: Callable[..., Any], bytes_moved: int) -> Benchmark:
    """Inductor skips the product's rounding to bfloat16, so peers need only be within a step."""
    sample = dataclasses.replace(sample, is_exact=False)
    return Benchmark(group, sample, lambda device: {"eager": plain, "torch.compile": compiled(plain)}, bytes_moved)


def _plain_softmax(x: Tensor, scale: Tensor, gain: Tensor, mask: Tensor) -> Tensor:
    return ((x.float() * scale + mask).softmax(-1) * gain).clamp(max=448).to(e4m3)


def _benchmarks(device: torch.device) -> list[Benchmark]:
    """Llama-3 8B's activations and weights, in decoding and in training."""
    one, both = (functools.partial(plain, to_fp8=_as_users_write) for plain in (_with_amax, _for_training))
    casts = [
        ((8, 4096), bf16, e4m3),
        ((2048, 4096), bf16, e4m3),
        ((512, 14336), bf16, e5m2),
        ((1024, 4096), fp32, e4m3),
    ]
    size, others = 1024 * 4096, "Other FP8 operators"
    return [
        *(_benchmark("Cast with amax", to_fp8(*c), one, math.prod(c[0]) * (c[1].itemsize + 1)) for c in casts),
        _benchmark("Cast with amax", hybrid((1024, 4096), bf16), both, 4 * size),
        _benchmark(others, from_fp8((1024, 4096), e4m3, bf16), lambda x, s, dtype: x.to(dtype) * s.to(dtype), 3 * size),
        _benchmark(others, softmax((16, 512, 512), bf16), _plain_softmax, 3 * size),
        _benchmark(others, total((1024, 4096), 0, fp32), lambda x: x.float().sum(0, keepdim=True), size),
    ]


CASES = Cases("fp8_cast", SAMPLES, BAD_CALLS, _benchmarks)
