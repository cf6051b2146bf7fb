"""Registers ops with torch, and holds what their autograd Functions share."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hpex_hidet._runtime import events, plans, settings

_LIBRARY = torch.library.Library("hpex_hidet", "DEF")
_warned: set[events.FellBack] = set()


def define(
    schema: str, allocate: Callable[..., Any], run: Callable[..., None], reference: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Registers an op whose tensors come first in its schema, and returns it.

    `allocate(*arguments)` checks them and returns the empty output or outputs, so it is also the op's fake.
    `run(device, outputs, *arguments)` fills them. `reference(*arguments)` stands in where there is no kernel.
    """
    name, _, rest = schema.partition("(")
    tensor_count = rest.partition("->")[0].count("Tensor")

    def implementation(*arguments: Any) -> Any:
        outputs = allocate(*arguments)
        device = plans.device_for(arguments[0].device)
        for tensor in arguments[:tensor_count]:
            if tensor is not None and tensor.dtype is torch.float64:
                device = "there are no float64 kernels"
        if isinstance(device, str):
            _report(events.FellBack(name, device))
            _copy_results(outputs, reference(*arguments))
        else:
            run(device, outputs, *arguments)
        return outputs

    _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hpex_hidet::{name}", allocate, lib=_LIBRARY)
    op: Callable[..., Tensor] = getattr(torch.ops.hpex_hidet, name).default
    return op


def _report(fallback: events.FellBack) -> None:
    if settings.strict():
        raise RuntimeError(f"{fallback.op} would run in plain PyTorch, as {fallback.reason}; HPEX_HIDET_STRICT is set")
    events.publish(fallback)
    if fallback not in _warned:
        _warned.add(fallback)
        warnings.warn(f"hpex_hidet runs {fallback.op} in plain PyTorch, as {fallback.reason}", stacklevel=1)


def _copy_results(outputs: Any, results: Any) -> None:
    if isinstance(outputs, Tensor):
        outputs, results = [outputs], [results]
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def tracks_gradient(*tensors: Tensor | None) -> bool:
    """Whether a call must go through its Function. One that need not is several microseconds quicker."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return forward_ad._current_level >= 0  # the Function refuses forward mode, which the bare op would ignore


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast region that covers the tensor's device, if one is open."""
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = tensor.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def reduction_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of a norm or softmax of the tensor. Autocast makes it float32 on CUDA, and leaves it on the CPU."""
    widened = tensor.is_cuda and tensor.dtype is not torch.float64 and autocast_dtype(tensor)
    return torch.float32 if widened else tensor.dtype


class _FirstDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Callable[..., Any], *arguments: Any) -> Any:
        ctx.op = op
        return op(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"hpex_hidet has no second derivatives: {ctx.op} cannot be differentiated")


def first_derivative(op: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a backward op. Under `create_graph`, its results raise if they are differentiated in turn."""
    return _FirstDerivative.apply(op, *arguments) if torch.is_grad_enabled() else op(*arguments)


def gradients_for(ctx: Any, *leading: Tensor | None) -> tuple[Tensor | None, ...]:
    """The given gradients, and None for each further argument that the caller passed."""
    return *leading, *[None] * (len(ctx.needs_input_grad) - len(leading))
