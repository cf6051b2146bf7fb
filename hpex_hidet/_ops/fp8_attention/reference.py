"""Attention with scales. `chain` is Gaudi's definition, from which the kernels leave out one rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops.attention import operands
from hpex_hidet._ops.attention import reference as attention
from hpex_hidet._ops.fp8_attention.arguments import Backward, Measured, Scaled
from hpex_hidet._ops.fp8_cast.reference import LARGEST, largest_size, to_fp8

Scale = Tensor | float


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _amax(tensor: Tensor) -> Tensor:
    return largest_size(tensor).reshape(1)


def _scales(call: Scaled) -> list[Scale]:
    pairs = zip(call.scale_tensors, call.scale_numbers, strict=True)
    return [number if tensor is None else tensor.reshape(()) * number for tensor, number in pairs]


def chain(
    tensors: Sequence[Any],
    options: Sequence[Any],
    scales: Sequence[Scale],
    dtype: torch.dtype,
    weights_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, amax_s and amax_o. The scaled weights are cast to `weights_dtype`, unless that is None."""
    (q, k, v, mask, spans, seed), (causal, scale, dropout_p) = tensors, options
    d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s, q_scale_o = scales
    weights = attention.probabilities(_widened(q) * d_scale_q, _widened(k) * d_scale_k, mask, spans, causal, scale)
    scaled = weights * q_scale_s
    if weights_dtype:
        scaled = to_fp8(scaled, weights_dtype).to(weights.dtype)
    out = attention.dropped(scaled, seed, dropout_p) @ attention.for_every_head(_widened(v), q) * d_scale_s * d_scale_v
    quantised = to_fp8(out * q_scale_o, dtype) if dtype in LARGEST else (out * q_scale_o).to(dtype)
    return quantised, _amax(weights), _amax(out)


def measured(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Measured(*arguments)
    (q, k, _, mask, spans, _), (d_scale_q, d_scale_k, *_) = call.tensors, _scales(call)
    out, *amaxes = chain(call.tensors, (call.causal, call.scale, call.dropout_p), _scales(call), call.dtype, None)
    if not call.keeps_statistics:
        return out, torch.cat(amaxes), amaxes[0].new_empty(0)
    q, k = _widened(q) * d_scale_q, _widened(k) * d_scale_k
    return out, torch.cat(amaxes), attention.statistics(q, k, mask, spans, call.causal, call.scale)


def output(*arguments: Any) -> Tensor:
    return measured(*arguments, False)[0]


def scale_of_scores(call: Backward) -> Scale:
    """What the logits' gradient lacks if it is found from the tensors as they are stored."""
    _, _, d_scale_v, q_scale_s, d_scale_s, d_scale_do = _scales(call)
    return d_scale_v * q_scale_s * d_scale_s * d_scale_do


def backward(*arguments: Any) -> tuple[Tensor, ...]:
    return backward_with_scores(*arguments)[:4]


def backward_with_scores(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of the dequantised q, k and v, the amax of that of the logits, and that gradient itself."""
    call = Backward(*arguments)
    d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s, d_scale_do = _scales(call)
    dequantised = operands.Backward.taken_from(
        call,
        query=_widened(call.query) * d_scale_q,
        key=_widened(call.key) * d_scale_k,
        value=_widened(call.value) * d_scale_v,
        grad=_widened(call.grad) * d_scale_do * q_scale_s * d_scale_s,
        keeps_scores=True,
    )
    dq, dk, dv, dscores = attention.backward(*dequantised)
    return dq, dk, dv, _amax(dscores), dscores
