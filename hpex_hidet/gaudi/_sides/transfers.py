"""A transfer copies, and a tensor that is there already stays as it is."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import sides
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi._alias import is_plain_cpu, side_named
from hpex_hidet.gaudi._patches.replacing import Function
from hpex_hidet.gaudi._sides import marks

_count_modes, _get_mode = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_mode
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_compiler_state = torch._guards._TLS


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


def _send_back(side: torch.device, grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(grad if grad is None else grad.to(side) for grad in grads)


def moved(to: Function, tensor: Tensor, device: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """`to` is torch's own, which would pass the gradient back as it is."""
    result = to(tensor, destination := for_factory(device, tensor), *arguments, **keywords)
    if destination is not device and isinstance(result, Tensor) and result.requires_grad and result.grad_fn:
        result.grad_fn.register_hook(partial(_send_back, HOST if device is CARD else CARD))
    return result
