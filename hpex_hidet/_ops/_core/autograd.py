"""What the ops' autograd Functions share."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def tracks_gradient(*arguments: object) -> bool:
    """Whether a call must go through its Function."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return True
    # The Function refuses forward mode, which the bare op would ignore.
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


class _UnusedContext:
    needs_input_grad = ()

    def _ignore(self, *arguments: object) -> None:
        pass

    save_for_backward = mark_non_differentiable = set_materialize_grads = _ignore


# Dynamo fails on `super().apply`. From torch 2.14 it is written in C, and takes the class without being unwrapped.
_apply = vars(torch.autograd.Function)["apply"]
_apply = getattr(_apply, "__func__", _apply)


class Function(torch.autograd.Function):
    """Stays out of autograd when no gradient can flow, as that would take longer than a small kernel."""

    @classmethod
    def apply(cls, *arguments: Any, **keywords: Any) -> Any:
        # A user's subclass may need a real context.
        if keywords or tracks_gradient(*arguments) or not cls.__module__.startswith("hpex_hidet."):
            return _apply(cls, *arguments, **keywords)
        return cls.forward(_UnusedContext(), *arguments)


def for_plain_tensors(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A Function's `apply` without the Python around it, for a call that has a gradient and that nothing watches."""
    owner: Any = getattr(apply, "__self__", None)
    return apply if owner is None else super(torch.autograd.Function, owner).apply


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


class ForwardOnly(torch.autograd.Function):
    """Evaluation need not turn gradients off, and training finds out at its first backward pass."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Tensor], message: str, *tensors: Tensor) -> Tensor:
        ctx.message = message
        return call()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)


def gradients_for(ctx: Any, *leading: Tensor | None) -> tuple[Tensor | None, ...]:
    """The given gradients, and None for each further argument that the caller passed.

    So Gaudi's classes can inherit a `backward`, and replace only `forward` with their own arguments.
    """
    return *leading, *[None] * (len(ctx.needs_input_grad) - len(leading))
