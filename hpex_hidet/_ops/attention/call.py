"""Brings a caller's attention arguments, of any rank and with broadcasting, to the ops, and differentiates them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks, fallback, seeds
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.attention import stock
from hpex_hidet._ops.attention.backward import extended_gradients_op, gradients_op
from hpex_hidet._ops.attention.forward import (
    dropout_mask_op,
    extended_op,
    extended_statistics_op,
    output_op,
    probabilities_op,
    statistics_op,
)
from hpex_hidet._ops.attention.operands import Forward
from hpex_hidet._ops.attention.spans import up_to_itself
from hpex_hidet._runtime import events

_LEAST_CAP, _MOST_CAP = 1e-30, 1e30  # the kernels divide by it in float32


def check_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        checks.is_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have axes of tokens and of channels, got shape {list(tensor.shape)}")
    if (k_shape := k.shape)[-1] != q.shape[-1]:
        raise ValueError(f"key must have shape [..., tokens, {q.shape[-1]}], as query has, got {list(k_shape)}")
    if v.shape[-2] != k_shape[-2]:
        raise ValueError(f"value must have shape [..., {k_shape[-2]}, channels], as key has, got {list(v.shape)}")
    if mask is not None:
        checks.is_tensor("attn_mask", mask)


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor


def _needs_no_broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    if not q.dim() == k.dim() == v.dim() == 4:
        return False
    (batch, heads, _, _), (k_batch, k_heads, _, _), (v_batch, v_heads, _, _) = q.shape, k.shape, v.shape
    return batch == k_batch == v_batch and k_heads == v_heads and (k_heads == heads or (grouped and heads > 1))


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[list[int], int]:
    """The result's leading axes, of which the last is its heads, and the number of heads of keys."""
    rank = max(q.dim(), k.dim(), v.dim(), 3)
    q_axes, k_axes, v_axes = ([1] * (rank - tensor.dim()) + list(tensor.shape[:-2]) for tensor in (q, k, v))
    leading, kv_heads = list(q_axes), v_axes[-1] if k_axes[-1] == 1 else k_axes[-1]
    for name, tensor, axes in (("key", k, k_axes), ("value", v, v_axes)):
        for axis, size in enumerate(axes):
            is_heads = axis == rank - 3
            if size in (1, leading[axis]) or (grouped and is_heads and q_axes[-1] != 1 and size == kv_heads):
                continue
            if leading[axis] != 1:
                hint = " (fewer heads than the query's need enable_gqa=True)" if is_heads and not grouped else ""
                raise ValueError(f"{name} must broadcast against {leading} + 2 axes, got {list(tensor.shape)}{hint}")
            leading[axis] = size
    return leading, kv_heads


def _as_rank_4(tensor: Tensor, outer: list[int], heads: int) -> Tensor:
    tail = heads, *tensor.shape[-2:]
    return tensor.expand(*outer, *tail).reshape(math.prod(outer), *tail)


def _with_one_batch_axis(tensor: Tensor | None, outer: list[int]) -> Tensor | None:
    """For a mask or spans, which go on broadcasting where they can."""
    if tensor is None or len(outer) < 2 or tensor.dim() < 4:
        return tensor
    return _as_rank_4(tensor, outer, tensor.shape[-3])


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    spans: Tensor | None
    seed: Tensor | None
    causal: bool
    scale: float
    dropout_p: float
    leading: list[int] | None = None
    """The result's leading axes, unless they are the op's."""

    @property
    def operands(self) -> tuple[Any, ...]:
        """The ops' first arguments."""
        return self.q, self.k, self.v, self.mask, self.spans, self.seed

    @property
    def options(self) -> tuple[bool, float, float]:
        return self.causal, self.scale, self.dropout_p

    def for_caller(self, result: Tensor) -> Tensor:
        return result if self.leading is None else result.view(*self.leading, *result.shape[2:])

    def output(self, softcap: float | None = None, sinks: Tensor | None = None) -> Tensor:
        if softcap is None and sinks is None:
            return self.for_caller(output_op(*self.operands, *self.options))
        if softcap is not None and not _LEAST_CAP <= (softcap := checks.real_number("softcap", softcap)) <= _MOST_CAP:
            raise ValueError(f"softcap must be None, or positive and from {_LEAST_CAP} to {_MOST_CAP}, got {softcap}")
        if sinks is not None:
            checks.is_tensor("sinks", sinks)
            checks.has_dtype("sinks", sinks)
            sinks = sinks.to(torch.promote_types(self.q.dtype, torch.float32))
        return self.for_caller(extended_op(*self.operands, sinks, *self.options, softcap))

    def probabilities(self) -> Tensor:
        return self.for_caller(probabilities_op(self.q, self.k, self.mask, self.spans, self.causal, self.scale))

    def dropout_mask(self) -> Tensor:
        """Without dropout, Gaudi's placeholder."""
        if self.seed is None:
            return self.q.new_ones(1, dtype=torch.int8)
        return self.for_caller(dropout_mask_op(self.seed, *self.q.shape[:3], self.k.shape[2], self.dropout_p))


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    grouped: bool,
    autocasts: bool = True,
) -> Call:
    """With `grouped`, the heads of k and v may be any divisor of q's. Otherwise they only broadcast."""
    if not 0 <= (dropout_p := checks.real_number("dropout_p", dropout_p)) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else checks.real_number("scale", scale)
    if autocasts and (dtype := autocast_dtype(q)):
        # The mask stays as it is: the kernels read any dtype, and float32's lowest value is infinite in float16.
        q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    if mask is not None and mask.dtype is torch.float64 and q.dtype is not torch.float64:
        mask = mask.where(mask.isinf(), mask.clamp(min=torch.finfo(torch.float32).min)).float()  # finite stays finite
    if causal and spans is not None:
        spans, causal = up_to_itself(spans, q), False
    leading = None
    if not _needs_no_broadcast(q, k, v, grouped):
        (*outer, heads), kv_heads = _leading_shape(q, k, v, grouped)
        leading = [*outer, heads] if max(q.dim(), k.dim(), v.dim()) > 2 else []
        if mask is not None:
            checks.broadcasts_to("attn_mask", mask.shape, (*leading, q.shape[-2], k.shape[-2]))
        q, k, v = _as_rank_4(q, outer, heads), _as_rank_4(k, outer, kv_heads), _as_rank_4(v, outer, kv_heads)
        mask, spans = _with_one_batch_axis(mask, outer), _with_one_batch_axis(spans, outer)
    seed = seeds.draw(q.device) if dropout_p else None
    return Call(q, k, v, mask, spans, seed, causal, scale, dropout_p, leading)


def with_mask(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """The inputs that get gradients, of a Function whose first arguments are q, k and v."""
    is_learned = mask is not None and mask.requires_grad and any(ctx.needs_input_grad[3:])
    return (q, k, v, mask) if mask is not None and is_learned else (q, k, v)


def by_argument(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """From the gradients of those inputs. The mask is the first argument after v that wants one."""
    if len(gradients) == 3:
        return gradients_for(ctx, *gradients)
    between = [position for position, wants in enumerate(ctx.needs_input_grad[3:]) if wants][0]  # noqa: RUF015
    return gradients_for(ctx, *gradients[:3], *[None] * between, gradients[3])


def saved_for_backward(
    ctx: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and its statistics. The tensors are as the Function was given them."""
    out, statistics = statistics_op(*call.operands, *call.options)
    ctx.save_for_backward(*call.operands, out, statistics)
    ctx.options, ctx.leading = call.options, call.leading
    ctx.inputs = [(input.shape, input.dtype) for input in with_mask(ctx, q, k, v, mask)]
    return call.for_caller(out), statistics


def summed_for(gradient: Tensor, leading: list[int] | None, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """From the op's rank 4 to an input's own shape and dtype."""
    if leading is not None:
        gradient = gradient.reshape(*leading[:-1], *gradient.shape[1:])
    is_ready = gradient.shape == shape and gradient.dtype is dtype
    return gradient if is_ready else gradient.sum_to_size(shape).to(dtype)


class Attention(Function):
    """With the op's arguments. Gaudi's classes bring their own `forward`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Any:
        return saved_for_backward(ctx, Call(q, k, v, mask, *rest), q, k, v, mask)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return gradients_for(ctx)
        (*operands, out, statistics), has_mask_gradient = ctx.saved_tensors, len(ctx.inputs) == 4
        if grad.shape != out.shape:
            grad = grad.reshape(out.shape)
        gradients = first_derivative(gradients_op, *operands, out, statistics, grad, *ctx.options, has_mask_gradient)
        summed = [summed_for(gradients[i], ctx.leading, shape, dtype) for i, (shape, dtype) in enumerate(ctx.inputs)]
        return by_argument(ctx, summed)


class _AttentionWithStatistics(Attention):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Any:
        out, statistics = saved_for_backward(ctx, Call(q, k, v, mask, *rest), q, k, v, mask)
        ctx.mark_non_differentiable(statistics)
        return out, statistics


class _ExtendedWithStatistics(Function):
    """With the arguments of `ExtendedForward`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, statistics = extended_statistics_op(*arguments)
        ctx.save_for_backward(*arguments[:7], out, statistics)
        ctx.options = arguments[7:]
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, learns_mask, learns_sinks = ctx.saved_tensors, ctx.needs_input_grad[3], ctx.needs_input_grad[6]
        dq, dk, dv, dscores, dsinks = first_derivative(extended_gradients_op, *saved, grad, *ctx.options, learns_mask)
        dmask = summed_for(dscores, None, saved[3].shape, saved[3].dtype) if learns_mask else None
        return gradients_for(ctx, dq, dk, dv, dmask, None, None, dsinks if learns_sinks else None)


def _wholly_in_torch(*arguments: Any) -> Callable[..., Tensor] | None:
    """If no kernel will serve either pass, torch's attention brings its own gradient and needs no statistics.

    With spans it would let one row's NaN into the gradients of all.
    """
    call = Forward(*arguments)
    if (
        type(call.query) is not Tensor
        or call.query.is_meta
        or call.spans is not None
        or not isinstance(reason := output_op.device_for(call), str)
    ):
        return None

    def attend(*arguments: Any) -> Tensor:
        call = Forward(*arguments)
        call.check(call.causal)
        fallback.report(events.FellBack(output_op.name, reason))
        return stock.forward(call)

    return attend if stock.takes(call) else None


output_op.differentiate_with(Attention.apply, instead=_wholly_in_torch)
statistics_op.differentiate_with(_AttentionWithStatistics.apply)
extended_op.differentiate_with(lambda *arguments: _ExtendedWithStatistics.apply(*arguments)[0])
extended_statistics_op.differentiate_with(_ExtendedWithStatistics.apply)
