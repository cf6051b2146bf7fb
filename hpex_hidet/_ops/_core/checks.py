"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor

from _hpex_kernels.kernel import Dtype

DTYPE_NAMES: dict[torch.dtype, Dtype] = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
FLOATS = (*DTYPE_NAMES, torch.float64)
FP8_NAMES: dict[torch.dtype, Literal["float8_e4m3fn", "float8_e5m2"]] = {
    torch.float8_e4m3fn: "float8_e4m3fn",
    torch.float8_e5m2: "float8_e5m2",
}
FP8 = tuple(FP8_NAMES)
NAMES: dict[torch.dtype, Any] = {**DTYPE_NAMES, **FP8_NAMES}

MAX_EXTENT = 2**30
"""The most rows of a tensor, and the most elements of a row. Kernels count them in 32 bits; offsets have 64."""

_FLOAT32_MAX = torch.finfo(torch.float32).max


def is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")


def has_dtype(name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...] = FLOATS) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, allowed))}, got {tensor.dtype}")


def is_dtype(name: str, dtype: object, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype}")


def has_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def broadcasts_to(name: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"{name} must broadcast to {list(target)}, got {list(shape)}")


def is_beside(name: str, tensor: Tensor, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} must be on the device of the other arguments, {other.device}, got {tensor.device}")


def is_gradient_of(grad: Tensor, output: Tensor) -> None:
    has_dtype("grad", grad, (output.dtype,))
    has_shape("grad", grad, output.shape)
    is_beside("grad", grad, output)


def has_own_elements(name: str, tensor: Tensor) -> None:
    """For a tensor that changes in place: each axis must step past all that the finer ones reach."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach and tensor.numel():
            raise ValueError(f"{name} changes in place, so its elements may not overlap; got strides {tensor.stride()}")
        reach += (size - 1) * stride


def needs_no_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires a gradient, which this op has none of; call it under torch.no_grad()")


def has_rows(name: str, tensor: Tensor) -> None:
    """A float tensor with a last axis."""
    has_dtype(name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar tensor")


def fits_kernels(name: str, tensor: Tensor) -> None:
    if (size := tensor.numel()) > MAX_EXTENT and max(tensor.shape[-1], size // tensor.shape[-1]) > MAX_EXTENT:
        raise ValueError(f"{name} may have at most 2**30 rows of at most 2**30 elements, got {list(tensor.shape)}")


def real_number(name: str, value: object) -> float:
    """A number, or a constant scalar tensor, that fits float32. Infinity and NaN pass, as they do in torch."""
    if not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        if not isinstance(value, Tensor) or value.dim() or value.requires_grad:
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    number: float = value  # type: ignore[assignment]
    if not torch.compiler.is_compiling() and _FLOAT32_MAX < abs(number) < math.inf:
        raise ValueError(f"{name} must fit in float32, got {value}")
    return number
