"""The hooks that carry tensors from one device to another as a model runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hpex_hidet._placement import nests
from hpex_hidet._placement.accelerator import move
from hpex_hidet._placement.layout import Border, Layout, Site, label
from hpex_hidet._runtime import sides

_ORIGIN = "_hpex_hidet_origin"


@dataclass(eq=False)
class _Crossing:
    site: Site
    resident: Tensor | None
    """A parameter there. Following it keeps the hook right after `model.cpu()`, or a load with `map_location`."""

    def _carry(self, leaf: Any) -> Any:
        device = self.site.device if self.resident is None else self.resident.device
        if isinstance(leaf, Tensor):
            return move(leaf, device, self.site.pin_memory)
        return leaf.to(device) if isinstance(leaf, PackedSequence) else leaf  # type: ignore[arg-type]


class _Inwards(_Crossing):
    def _lend(self, leaf: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(leaf, Tensor):
            return self._carry(leaf)
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # whose tensors would have no version
                return self._lend(leaf)
        if (copy := self._carry(leaf)) is not leaf:
            vars(copy)[_ORIGIN] = self, leaf, copy._version
        return copy

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return nests.map_leaves(self._lend, args), nests.map_leaves(self._lend, kwargs)


@dataclass(eq=False)
class _WriteBack:
    """Passes on to the caller what the module wrote into the copies of its arguments."""

    inwards: _Inwards

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, results: Any) -> None:
        for copy in () if torch.compiler.is_compiling() else nests.leaves((args, kwargs)):
            if isinstance(copy, Tensor) and vars(copy).get(_ORIGIN, [None])[0] is self.inwards:
                _, original, version = vars(copy).pop(_ORIGIN)
                if copy._version != version:
                    original.copy_(copy.to(original.device))


class _Outwards(_Crossing):
    def __call__(self, module: nn.Module, args: Any, results: Any) -> Any:
        return nests.map_leaves(self._carry, results)


def needed(layout: Layout) -> dict[nn.Module, Border]:
    if all(sides.is_same(site.device, sides.HOST) for site in layout.sites.values()):
        return {}
    borders = {module: border for module, border in layout.borders.items() if any(border)}
    for module in borders:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"{label(layout.names[module])} is a ScriptModule, which takes no hooks: "
                "place a torch.nn.Sequential that holds it, or pass hooks=False"
            )
    return borders


def _remove(module: nn.Module) -> None:
    """Hooks are found by their type, as their handles would not survive a copy of the model."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Crossing | _WriteBack)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)


def _residents(model: nn.Module) -> dict[torch.device, Tensor]:
    """The smallest parameter on each device, as a hook would keep it alive if the model dropped it."""
    params = [param for param in model.parameters() if not nn.parameter.is_lazy(param)]
    return {param.device: param for param in sorted(params, key=Tensor.numel, reverse=True)}


def replace(model: nn.Module, borders: dict[nn.Module, Border]) -> None:
    residents = _residents(model)
    for module in model.modules():
        _remove(module)
        inwards, outwards = borders.get(module, Border())
        if inwards:
            hook = _Inwards(inwards, residents.get(inwards.device))
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            module.register_forward_hook(_WriteBack(hook), prepend=True, with_kwargs=True)
        if outwards:
            module.register_forward_hook(_Outwards(outwards, residents.get(outwards.device)))
