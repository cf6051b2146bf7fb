"""The op of a linear layer and its loss, and its two ways to a gradient.

A mean's or a sum's gradients are one number times sums that the forward pass can make while it has the logits, so they
take three products in all. Per-token gradients are not known until backward, which works out the logits again.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks, dispatch, memory
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.cross_entropy import chunks, validation
from hpex_hidet._ops.cross_entropy.arguments import Head, wide
from hpex_hidet._ops.cross_entropy.chunks import Sums, Wanted
from hpex_hidet._ops.cross_entropy.rescaling import rescaled

_TENSORS = 5  # the first of `Head`'s fields
_FLOAT16_GAIN = 1024.0

Gradients = tuple[Tensor | None, ...]


def _checked(*arguments: Any) -> Head:
    input, linear_weight, linear_bias, *_ = head = Head(*arguments)
    checks.is_dtype("dtype", head.dtype, checks.FLOATS)
    for name, tensor in ("input", input), ("linear_weight", linear_weight), ("linear_bias", linear_bias):
        if tensor is not None:
            checks.has_dtype(name, tensor)
            checks.is_beside(name, tensor, input)
    if input.dim() != 2 or linear_weight.dim() < 2 or linear_weight.shape[-1] != input.shape[1]:
        raise ValueError(
            "input must have shape [N, features] and linear_weight [..., C, features], "
            f"got {list(input.shape)} and {list(linear_weight.shape)}"
        )
    if linear_bias is not None:
        checks.has_shape("linear_bias", linear_bias, linear_weight.shape[:-1])
    validation.check_loss(head, (input.shape[0], *linear_weight.shape[:-1]), head.dtype)
    return head


def _walk(grad: Tensor | None, wanted: list[bool], *arguments: Any) -> Sums:
    memory.check(vars(head := _checked(*arguments)))
    return chunks.walk(head, grad, Wanted(*wanted))


# Each is one op, so that a compiler sees neither the loop over chunks nor the host's look at the labels.
loss_op = dispatch.register(
    f"linear_cross_entropy({Head.schema()}) -> Tensor",
    lambda *arguments: _walk(None, [], *arguments).loss,
    lambda *arguments: chunks.new_sums(_checked(*arguments), Wanted()).loss,
)
sums_op = dispatch.register(
    f"linear_cross_entropy_sums(Tensor grad, bool[4] wanted, {Head.schema()}) -> ({', '.join(['Tensor'] * 6)})",
    lambda *arguments: tuple(_walk(*arguments)),
    lambda grad, wanted, *arguments: tuple(chunks.new_sums(_checked(*arguments), Wanted(*wanted))),
)


def _early_gain(head: Head) -> Tensor:
    """What stands in for the incoming gradient. A loss scale comes too late to keep float16's small ones from 0."""
    if head.dtype is not torch.float16:
        return head.input.new_ones((), dtype=wide(head.dtype))
    gain = head.input.new_full((), _FLOAT16_GAIN / head.scale, dtype=torch.float32)
    if head.weight is None or not head.weight.numel():
        return gain
    return gain / torch.where((heaviest := head.weight.abs().amax()) > 0, heaviest, 1.0)


def _early_sums(head: Head, wanted: Wanted) -> Sums:
    """The divisor is what the incoming gradient must be divided by."""
    sums = Sums(*sums_op(gain := _early_gain(head), wanted, *head))
    if head.reduction == "sum":
        return sums._replace(divisor=gain)
    if head.target.is_floating_point():
        return sums._replace(divisor=gain * sums.divisor.clamp(min=1))
    # With every row ignored the loss is NaN, and yet the gradients are 0.
    return sums._replace(divisor=torch.where((head.target != head.ignore_index).any(), gain * sums.divisor, gain))


def _rescaled(grad: Tensor, may_overwrite: bool, wanted: Wanted, divisor: Tensor, *tensors: Tensor) -> Gradients:
    pairs = zip(wanted, tensors[:3], tensors[3:], strict=False)
    return tuple(rescaled(sums, grad, divisor, like, may_overwrite) if flag else None for flag, sums, like in pairs)


def _recomputed(grad: Tensor, wanted: Wanted, *arguments: Any) -> Gradients:
    head = Head(*arguments)
    if head.reduction == "mean":  # of probabilities, as only their gradient brings a mean here
        grad = grad / math.prod(head.target.shape[:-1])
    _, _, *gradients = sums_op(grad, wanted, *head)
    return tuple(
        sums.to(like.dtype) if flag else None for flag, sums, like in zip(wanted, gradients, head, strict=False)
    )


def _is_last_use(saved: Tensor) -> bool:
    """Whether autograd is about to free it. A tracer's tensors are subclasses, and its graph may run many times."""
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
    return type(saved) is Tensor and not (keeps_graph or torch.is_grad_enabled())


class LinearCrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        head, wanted = Head(*arguments), Wanted(*ctx.needs_input_grad[:4])
        ctx.wanted, ctx.options = wanted, arguments[_TENSORS:]
        if not any(wanted) or head.reduction == "none" or wanted.target:
            ctx.save_for_backward(*arguments[:_TENSORS])
            return loss_op(*arguments)
        loss, divisor, *gradients, _ = _early_sums(head, wanted)
        ctx.save_for_backward(*arguments[:_TENSORS], divisor, *gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        given, early = saved[:_TENSORS], saved[_TENSORS:]
        if early:
            gradients = first_derivative(_rescaled, grad, _is_last_use(early[0]), ctx.wanted, *early, *given)
        else:
            gradients = first_derivative(_recomputed, grad, ctx.wanted, *given, *ctx.options)
        return gradients_for(ctx, *gradients)


dispatch.differentiate_with(LinearCrossEntropy.apply, loss_op)
