"""A transfer copies, and a tensor that is there already stays as it is."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import sides
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi._alias import is_plain_cpu, is_the_card, side_named
from hpex_hidet.gaudi._patches.replacing import Function
from hpex_hidet.gaudi._sides import marks

_count_modes, _get_mode = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_mode
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_compiler_state = torch._guards._TLS

CPU = torch.device("cpu")
"""It names no side, as it is made before the patches."""


def sees_one_cpu() -> bool:
    """Tracers with fake tensors do, and so does the code that they make. `compiled.py` works the sides out for them."""
    return (
        marks.thread.is_in_card_graph
        or getattr(_compiler_state, "tracing_context", None) is not None
        or (_count_modes() > 0 and _get_mode(_FAKE) is not None)
    )


def for_factory(device: Any, like: Any = None) -> Any:
    """The real `device` as a factory must get it. Its result would otherwise be on the side of `like`."""
    side = device if device is CARD else side_named(device) or (HOST if is_plain_cpu(device) else None)
    if side is None or not sides.are_apart or marks.is_on_card(like) == (side is CARD) or sees_one_cpu():
        return device
    return marks.onto(side)


def recorded_on(side: torch.device, function: Function, *arguments: Any, **keywords: Any) -> Tensor:
    """Calls a factory or `to` so that the graph being traced keeps the side, even in a file.

    A fake tensor keeps the device's index and could then meet no other, so a second step drops it.
    """
    return function(*arguments, **keywords | {"device": marks.onto(side)}).to(CPU)


def is_made_beside(name: str) -> bool:
    """Whether a factory takes its first operand's side, though the graph or its decomposition may drop that operand."""
    return name.startswith("new_") or name.endswith("_like")


def side_recorded(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.device | None:
    """In a call of an operator, as when such a graph is traced again. There "cpu" names no side."""
    device = keywords.get("device", arguments[1] if len(arguments) > 1 else None)
    return marks.side_onto(device) or (CARD if "device" in keywords and is_the_card(device) else None)


def _send_back(side: torch.device, grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(grad if grad is None else grad.to(side) for grad in grads)


class Replaying:
    """Stands for an operator's function, so that a transfer in a graph sends the gradient back too."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __hash__(self) -> int:  # the operator's own, by which torch's tables know it already
        return hash(self._function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._function(*arguments, **keywords)
        if type(result) is Tensor and arguments and side_recorded(arguments, keywords) and result.grad_fn:
            result.grad_fn.register_hook(partial(_send_back, marks.side_of(arguments[0])))
        return result


class _Homing:
    """A hook that sends a gradient to its tensor's side."""

    __torch_unserializable__ = True

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._side = weakref.ref(tensor), marks.side_of(tensor)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        tensor = self._tensor()  # a parameter may have moved since
        return grad if grad is None else grad.to(self._side if tensor is None else marks.side_of(tensor))


def keep_gradient_beside(value: object) -> None:
    """For an input of a compiled graph, whose backward pass knows nothing of its transfers."""
    if isinstance(value, Tensor) and value.requires_grad and value.device.type == "cpu":
        hooks = value._backward_hooks or {}
        if not any(isinstance(hook, _Homing) for hook in hooks.values()):
            value.register_hook(_Homing(value))


def moved(to: Function, tensor: Tensor, device: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """`to` is torch's own, which would pass the gradient back as it is."""
    result = to(tensor, destination := for_factory(device, tensor), *arguments, **keywords)
    if destination is not device and isinstance(result, Tensor) and result.requires_grad and result.grad_fn:
        result.grad_fn.register_hook(partial(_send_back, HOST if device is CARD else CARD))
    return result
