"""Attention over sequences that are packed along one axis, whose keys may lie in pages."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.attention.backward import extended_gradients_op
from hpex_hidet._ops.attention.call import autocast
from hpex_hidet._ops.attention.forward import natural_tops_op
from hpex_hidet._ops.attention.varlen.forward import as_one_row, output_op, statistics_op, with_spans
from hpex_hidet._ops.attention.varlen.operands import Varlen

__all__ = ["log_sums", "output_op", "prepare", "statistics_op"]

_TENSORS = 8


class _Attention(Function):
    """With the arguments of `Varlen`. Its backward pass is that of attention with spans."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, statistics = statistics_op(*arguments)
        ctx.save_for_backward(*arguments[:_TENSORS], out, statistics)
        ctx.options = arguments[_TENSORS:]
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, out, statistics = ctx.saved_tensors
        call = with_spans(Varlen(*tensors, *ctx.options))
        results, options = (
            (as_one_row(out), statistics, as_one_row(grad)),
            (False, call.scale, 0.0, call.softcap, False),
        )
        *gradients, _, dsinks = first_derivative(extended_gradients_op, *call.tensors, call.sinks, *results, *options)
        dq, dk, dv = (gradient[0].transpose(0, 1) for gradient in gradients)
        return gradients_for(ctx, dq, dk, dv, None, None, None, None, None if call.sinks is None else dsinks)


def _with_gradient(*arguments: Any) -> Any:
    call = Varlen(*arguments)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        for name, tensor in ("block_table", call.block_table), ("seqused_k", call.seqused_k):
            if tensor is not None:
                raise RuntimeError(f"{name} is only for inference, and has no gradient; call under torch.no_grad()")
    return _Attention.apply(*arguments)


output_op.differentiate_with(lambda *arguments: _with_gradient(*arguments)[0])
statistics_op.differentiate_with(_with_gradient)


def prepare(
    query: Tensor, key: Tensor, value: Tensor, *tables: Tensor | None, max_q: int, max_k: int
) -> tuple[Any, ...]:
    """The ops' arguments as far as `max_k`. That is only a hint, so a growing cache's steps can share a shortcut."""
    if dtype := autocast_dtype(query):
        query, key, value = autocast(query, dtype), autocast(key, dtype), autocast(value, dtype)
    if not torch.compiler.is_compiling() and type(max_k) is int and max_k > 0:
        max_k = next_power_of_two(max_k)
    return query, key, value, *tables, max_q, max_k


def log_sums(statistics: Tensor, dtype: torch.dtype) -> Tensor:
    """`[heads, tokens]`, with -inf for a row that sees nothing."""
    reciprocals = statistics[0, ..., 1]
    sums: Tensor = natural_tops_op(statistics, dtype, False)[0, ..., 0] - reciprocals.log()
    return sums.where(reciprocals != 0, -torch.inf)
