"""Which device each part of a model gets, and where tensors must cross. Nothing is moved here."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpex_hidet._placement.accelerator import Accelerator

Setting = Accelerator | str | torch.device


@dataclass(frozen=True)
class Site:
    """A device that exists, named as its tensors name it."""

    device: torch.device
    pin_memory: bool = field(compare=False)

    @staticmethod
    def of(name: str, setting: Setting) -> "Site":
        if not isinstance(setting, Setting):
            raise TypeError(f"{name} must be an Accelerator, a str or a torch.device, got {type(setting).__name__}")
        try:
            accelerator = setting if isinstance(setting, Accelerator) else Accelerator(setting)
            device = accelerator._torch_device()
        except (ValueError, RuntimeError) as error:
            raise type(error)(f"{name}: {error}") from None
        if device.index is None:
            device = torch.empty(0, device=device).device  # the current GPU
        return Site(device, accelerator.pin_memory)


class Border(NamedTuple):
    """Where a module's arguments and results are sent. None leaves them where they are."""

    inwards: Site | None = None
    outwards: Site | None = None


def label(name: str) -> str:
    return repr(name) if name else "the model"


def _children(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((f"{name}.{key}" if name else key, child) for key, child in module.named_children())


def _own_tensors(name: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(name, recurse=False), module.named_buffers(name, recurse=False))


def _settings(models: list[nn.Module], submodules: Mapping[Any, Setting]) -> dict[nn.Module, Site]:
    """Each submodule's own setting: its entry in `submodules`, else its attribute."""
    named: dict[str | nn.Module, list[nn.Module]] = {}
    for model in models:
        for name, module in model.named_modules(remove_duplicate=False):
            named.setdefault(name, []).append(module)
            named[module] = [module]
    settings: dict[nn.Module, Site] = {}
    for key, setting in submodules.items():
        shown = repr(key) if isinstance(key, str) else f"<{type(key).__name__}>"
        if key not in named:
            raise ValueError(f"each key of submodules must be a submodule of a model, or its name, got {shown}")
        settings |= dict.fromkeys(named[key], Site.of(f"submodules[{shown}]", setting))
    for name, module in chain.from_iterable(model.named_modules() for model in models):
        # Other libraries keep objects of their own under this name.
        if module not in settings and isinstance(own := getattr(module, "accelerator", None), Setting):
            settings[module] = Site.of(f"the accelerator of {label(name)}", own)
    return settings


class Layout:
    def __init__(self, models: list[nn.Module], default: Site, submodules: Mapping[Any, Setting]) -> None:
        parts = {part for model in models for part in model.modules() if part is not model}
        self.models = [model for model in dict.fromkeys(models) if model not in parts]
        self.sites: dict[nn.Module, Site] = {}
        self.borders: dict[nn.Module, Border] = {}
        self.names: dict[nn.Module, str] = {}
        self.owners: dict[Tensor, tuple[str, Site]] = {}
        self._settings = _settings(self.models, submodules)
        for model in self.models:
            site = self._settings.get(model, default)
            self._visit("", model, site, arrives_on=None, wanted_on=site)

    def is_uniform(self, module: nn.Module) -> bool:
        return all(self.sites.get(part, self.sites[module]) == self.sites[module] for part in module.modules())

    def _is_indifferent(self, module: nn.Module) -> bool:
        """An activation, say, runs wherever its inputs are."""
        return not any(part in self._settings or any(_own_tensors("", part)) for part in module.modules())

    def _claim(self, name: str, tensor: Tensor, site: Site) -> None:
        first_name, first_site = self.owners.setdefault(tensor, (name, site))
        if first_site != site:
            raise ValueError(
                f"{first_name!r} and {name!r} are one tensor, so they must be on one device, "
                f"got {first_site.device} and {site.device}"
            )

    def _set_border(self, name: str, module: nn.Module, border: Border) -> None:
        known = self.borders.get(module, border)
        if known.outwards != border.outwards:
            raise ValueError(
                f"{label(self.names[module])} and {label(name)} are one module, so its callers must be on one device"
            )
        self.borders[module] = Border(known.inwards or border.inwards, known.outwards)

    def _visit(
        self, name: str, module: nn.Module, inherited: Site, arrives_on: Site | None, wanted_on: Site | None
    ) -> None:
        """`arrives_on` and `wanted_on` are the caller's devices for arguments and results. None stands for any."""
        site = self.sites[module] = self._settings.get(module, inherited)
        if self._is_indifferent(module):
            return
        self.names.setdefault(module, name)
        for tensor_name, tensor in _own_tensors(name, module):
            self._claim(tensor_name, tensor, site)

        forward = inspect.getattr_static(module, "forward")
        is_split = any(self._settings.get(child, site) != site for child in module.children())
        if forward is nn.Module.forward:
            pass  # a ModuleList or the like, whose caller calls its children
        elif forward is nn.Sequential.forward and is_split:
            # It computes nothing itself, so tensors go straight from one child's device to the next.
            self._set_border(name, module, Border(outwards=wanted_on))
            arrives_on = wanted_on = None
        else:
            inwards, outwards = (None if arrives_on == site else site), (None if wanted_on == site else wanted_on)
            self._set_border(name, module, Border(inwards, outwards))
            arrives_on = wanted_on = site
        for child_name, child in _children(name, module):
            self._visit(child_name, child, site, arrives_on, wanted_on)
