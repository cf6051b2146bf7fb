"""The two halves of a Function over FP8 attention, for a caller's tensors and scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops import fp8_attention as fp8
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autograd import first_derivative
from hpex_hidet._ops._core.checks import FP8
from hpex_hidet._ops._core.scales import Scale, check_single, tensor_and_factor
from hpex_hidet._ops.attention import call, spans
from hpex_hidet._ops.fp8_cast import cast_back


class Scales(NamedTuple):
    """In the ops' order."""

    d_scale_q: Scale = None
    d_scale_k: Scale = None
    d_scale_v: Scale = None
    q_scale_s: Scale = None
    d_scale_s: Scale = None
    q_scale_o: Scale = None


def _split(name: str, scale: Scale, q: Tensor) -> tuple[Tensor | None, float]:
    """Checked here too, since the ops are not given a `q_scale_s` that has no effect."""
    tensor, number = tensor_and_factor(name, scale)
    check_single(name, tensor, q)
    return tensor, number


def _split_all(scales: Scales, q: Tensor) -> tuple[list[Tensor | None], list[float]]:
    parts = [_split(name, scale, q) for name, scale in zip(Scales._fields, scales, strict=True)]
    if q.dtype not in FP8:
        for name, scale in zip(Scales._fields, scales, strict=True):
            if scale is not None:
                raise ValueError(f"{name} needs FP8 tensors; with a query in {q.dtype}, every scale must be None")
    if scales.d_scale_s is None:  # it would undo q_scale_s
        parts[Scales._fields.index("q_scale_s")] = None, 1.0
    return [tensor for tensor, _ in parts], [number for _, number in parts]


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool | None = False,
    scale: float | None = None,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
) -> call.Call:
    call.check_tensors(q, k, v, mask)
    mask, visible = spans.of_gaudi_call(q, k, mask, valid_seq_len, seq_padding_type)
    grouped, autocasts = q.dim() == 4, q.dtype not in FP8
    prepared = call.prepare(q, k, v, mask, visible, bool(is_causal), scale, dropout_p, grouped, autocasts)
    if valid_seq_len is None:
        return prepared
    v = _cleared(prepared.v, prepared.spans)  # if sequences shared one head of keys, each now has its own
    return prepared._replace(k=prepared.k.expand(*v.shape[:2], -1, -1), v=v)


def _cleared(tensor: Tensor, visible: Tensor | None) -> Tensor:
    """With zeros for the tokens that see nothing, which are the padding. A weight of 0 would not hide a NaN there."""
    if visible is None:
        return tensor
    is_padding = visible[..., :1] >= visible[..., 1:]
    if tensor.dtype in FP8:
        return torch.where(is_padding, 0, tensor.view(torch.uint8)).view(tensor.dtype)
    return torch.where(is_padding, 0, tensor)


def forward(
    ctx: Any, prepared: call.Call, scales: Scales, inputs: Sequence[Tensor], trains: bool, measures: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, amax_s and amax_o. If it `trains`, it saves what `backward` needs for the shapes of `inputs`."""
    q = prepared.q
    if isinstance(scales.q_scale_o, (int, float)) and scales.q_scale_o == 0:  # Gaudi's other way to say None
        scales = scales._replace(q_scale_o=None)
    tensors, numbers = _split_all(scales, q)
    wide_dtype = torch.bfloat16 if q.dtype in FP8 else q.dtype
    dtype = wide_dtype if scales.q_scale_o is None else q.dtype
    operands, options = prepared.operands, prepared.options
    arguments = *operands, *tensors, *options, *numbers, dtype
    if trains:
        (*shared_tensors, _), (*shared_numbers, _) = tensors, numbers  # all but q_scale_o
        unquantised = *operands, *shared_tensors, None, *options, *shared_numbers, 1.0, wide_dtype
        out, amaxes, statistics = fp8.measured_op(*unquantised, True)
        ctx.save_for_backward(*operands, out, statistics, *shared_tensors)
        ctx.options, ctx.leading, ctx.numbers = options, prepared.leading, shared_numbers
        ctx.inputs = [(input.shape, input.dtype) for input in inputs]
        if dtype is not wide_dtype:  # too coarse for the backward pass, and a cast of the other would round twice
            out = fp8.output_op(*arguments)
    elif measures:
        out, amaxes, _ = fp8.measured_op(*arguments, False)
    else:
        out, amaxes = fp8.output_op(*arguments), q.new_zeros(2, dtype=torch.float32)
    return prepared.for_caller(out), amaxes[:1], amaxes[1:]


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Exactly, so that the scores are those of the forward pass."""
    return cast_back(tensor, None, dtype) if tensor.dtype in FP8 else tensor.to(dtype)


def backward(ctx: Any, grad: Tensor, d_scale_do: Scale = None) -> tuple[Tensor, ...]:
    """The gradients of the dequantised inputs, which are bfloat16 for FP8 tensors, and then amax_ds."""
    q, k, v, mask, visible, seed, out, statistics, *tensors = ctx.saved_tensors
    checks.is_tensor("dout", grad)
    checks.has_shape("dout", grad, out.shape if ctx.leading is None else (*ctx.leading, *out.shape[2:]))
    q, k, v, grad = [_widened(tensor, out.dtype) for tensor in (q, k, v, grad.reshape(out.shape))]
    q, grad = _cleared(q, visible), _cleared(grad, visible)
    if k.shape[2] == q.shape[2]:  # as it is wherever there is padding
        k = _cleared(k, visible)
    tensor, number = _split("d_scale_do", d_scale_do, q)
    scaled = *tensors, tensor, *ctx.options, *ctx.numbers, number
    op = fp8.scores_op if len(ctx.inputs) == 4 else fp8.gradients_op
    dq, dk, dv, amax_ds, *dscores = first_derivative(op, q, k, v, mask, visible, seed, out, statistics, grad, *scaled)
    gradients = [
        call.summed_for(gradient, ctx.leading, shape, out.dtype if dtype in FP8 else dtype)
        for gradient, (shape, dtype) in zip((dq, dk, dv, *dscores), ctx.inputs, strict=True)
    ]
    return *gradients, amax_ds
