"""Attention with scales. `chain` is Gaudi's definition, from which the kernels leave out one rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._reference import attention
from hpex_hidet._reference.fp8_cast import LARGEST, largest_size, to_fp8

Scale = Tensor | float


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _amax(tensor: Tensor) -> Tensor:
    return largest_size(tensor).reshape(1)


def _scales(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> list[Scale]:
    pairs = zip(tensors, numbers, strict=True)
    return [number if tensor is None else tensor.reshape(()) * number for tensor, number in pairs]


def chain(
    operands: Sequence[Any],
    options: Sequence[Any],
    scales: Sequence[Scale],
    dtype: torch.dtype,
    weights_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, amax_s and amax_o. The scaled weights are cast to `weights_dtype`, unless that is None."""
    (q, k, v, mask, spans, seed), (causal, scale, dropout_p) = operands, options
    d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s, q_scale_o = scales
    weights = attention.probabilities(_widened(q) * d_scale_q, _widened(k) * d_scale_k, mask, spans, causal, scale)
    scaled = weights * q_scale_s
    if weights_dtype:
        scaled = to_fp8(scaled, weights_dtype).to(weights.dtype)
    out = attention.dropped(scaled, seed, dropout_p) @ attention.for_every_head(_widened(v), q) * d_scale_s * d_scale_v
    quantised = to_fp8(out * q_scale_o, dtype) if dtype in LARGEST else (out * q_scale_o).to(dtype)
    return quantised, _amax(weights), _amax(out)


def measured(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    operands, options, (dtype, keeps_statistics) = arguments[:6], arguments[12:15], arguments[21:]
    scales = _scales(arguments[6:12], arguments[15:21])
    out, *amaxes = chain(operands, options, scales, dtype, None)
    q, k, v = (_widened(tensor) * scale for tensor, scale in zip(operands[:3], scales, strict=False))
    statistics = attention.forward_with_statistics(q, k, v, *operands[3:], *options)[1] if keeps_statistics else None
    return out, torch.cat(amaxes), amaxes[0].new_empty(0) if statistics is None else statistics


def output(*arguments: Any) -> Tensor:
    return measured(*arguments, False)[0]


def backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the dequantised q, k and v, and the amax of that of the logits."""
    d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s, d_scale_do = _scales(arguments[9:15], arguments[18:])
    q, k, v, grad = (_widened(arguments[i]) for i in (0, 1, 2, 8))
    dequantised, grad = (q * d_scale_q, k * d_scale_k, v * d_scale_v), grad * d_scale_do * q_scale_s * d_scale_s
    unscaled: list[Any] = [*dequantised, *arguments[3:8], grad, *arguments[15:18], True]
    dq, dk, dv, dscores = attention.backward(*unscaled)
    return dq, dk, dv, _amax(dscores)
