"""The linear layer with 8-bit or 4-bit weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.quantized_linear import check_weight, packing, quantized_linear_op
from hpex_hidet.functional._linear import _lowered

__all__ = ["QuantizedWeight", "dequantize_weight", "quantize_weight", "quantized_linear"]


class QuantizedWeight(NamedTuple):
    """A matrix of `[out_features, in_features]` as small integers, with one scale for every 32 along a row."""

    codes: Tensor
    scales: Tensor
    out_features: int
    in_features: int


def _is_quantized(weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"weight must be a QuantizedWeight, as quantize_weight gives, got {type(weight).__name__}")
    checks.is_tensor("codes", weight.codes)
    checks.is_tensor("scales", weight.scales)


def quantize_weight(weight: Tensor, bits: int) -> QuantizedWeight:
    """Rounds a linear layer's weight to 8 or 4 bits, on its own device. The scales add half a bit to each."""
    checks.is_tensor("weight", weight)
    checks.has_dtype("weight", weight)
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix, got {list(weight.shape)}")
    if not isinstance(bits, int) or bits not in packing.BITS:
        raise ValueError(f"bits must be 8 or 4, got {bits!r}")
    return QuantizedWeight(*packing.pack(weight.detach(), bits), weight.shape[0], weight.shape[1])


def dequantize_weight(
    weight: QuantizedWeight, rows: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The matrix that `weight` stands for, or those of its `rows` that an embedding would look up."""
    _is_quantized(weight)
    check_weight(*weight)
    checks.is_dtype("dtype", dtype, checks.FLOATS)
    codes, scales, out_features, in_features = weight
    if rows is None:
        return packing.unpack(codes, scales, torch.arange(out_features, device=codes.device), in_features).to(dtype)
    checks.is_tensor("rows", rows)
    checks.has_dtype("rows", rows, (torch.int64, torch.int32))
    checks.is_beside("rows", rows, codes)
    # Indexing would wrap a negative row, and would take one in the last block's padding.
    valid = torch.nn.functional.embedding(rows, rows.new_zeros(1, 1).expand(out_features, 1))[..., 0]
    return packing.unpack(codes, scales, rows + valid, in_features).to(dtype)


def quantized_linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`input @ dequantize_weight(weight).T + bias`, in the dtype of `input` and the bias. It has no gradient."""
    checks.is_tensor("input", input)
    _is_quantized(weight)
    if bias is not None:
        checks.is_tensor("bias", bias)
    if input.shape[-1:] != (weight.in_features,):
        raise ValueError(f"input must have a last axis of {weight.in_features} for weight, got {list(input.shape)}")
    if dtype := autocast_dtype(input):
        input, bias = _lowered(input, dtype), None if bias is None else _lowered(bias, dtype)
    result: Tensor = quantized_linear_op(input, weight.codes, weight.scales, bias, weight.out_features)
    return result
