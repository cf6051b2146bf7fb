"""Moving modules and parameters in place, in a way that can be taken back."""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hpex_hidet._placement.layout import Layout
from hpex_hidet._runtime import sides


def _exchange(param: Tensor, data: Tensor, grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Gives a parameter new contents and returns the old. It stays the object that optimizers and its ties refer to."""
    old_grad, param.grad = param.grad, None
    try:
        if torch._has_compatible_shallow_copy_type(param, data) and not is_traceable_wrapper_subclass(data):
            old_data, param.data = param.data, data
        else:
            old_data = nn.Parameter(data, param.requires_grad)
            old_data.__dict__ = vars(param) | vars(old_data)
            torch.utils.swap_tensors(param, old_data)
    except BaseException:
        param.grad = old_grad
        raise
    param.grad = grad
    return old_data, old_grad


class Moves(ExitStack):
    """Leaving the context takes everything back, unless `pop_all` has been called."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[tuple[Tensor, torch.device], Tensor] = {}
        self._originals: dict[Tensor, Tensor] = {}
        self._old_contents: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    @torch.inference_mode(False)  # or the result could not be trained
    @torch.no_grad()
    def tensor(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A parameter moves in place. Anything else is copied, once however many refer to it."""
        if sides.is_same(tensor.device, device):
            return tensor
        if isinstance(tensor, nn.Parameter):
            grad = None if tensor.grad is None else tensor.grad.to(device)
            self._old_contents[tensor] = _exchange(tensor, tensor.to(device), grad)
            return tensor
        if (tensor, device) not in self._copies:
            moved = self._copies[tensor, device] = tensor.to(device)
            self._originals[moved] = tensor
        return self._copies[tensor, device]

    def _restored(self, tensor: Tensor) -> Tensor:
        if tensor in self._old_contents:
            _exchange(tensor, *self._old_contents.pop(tensor))
        return self._originals.get(tensor, tensor)

    def _through(self, apply: Callable[[Callable[[Tensor], Tensor]], Any], device: torch.device) -> None:
        self.callback(apply, self._restored)
        apply(partial(self.tensor, device=device))

    def parameter(self, param: nn.Parameter, device: torch.device) -> None:
        self._through(lambda function: function(param), device)

    def module(self, module: nn.Module, layout: Layout) -> None:
        site = layout.sites[module]
        if layout.is_uniform(module):
            self._through(module._apply, site.device)  # which an RNN, for one, overrides
            return
        self._through(partial(nn.Module._apply, module, recurse=False), site.device)
        for child in module.children():
            self.module(child, layout)

    def assign(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        self.callback(mapping.__setitem__, key, mapping[key])
        mapping[key] = value
