"""Makes Intel's module paths lead to ours. Both names give the same module."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_KERNEL_PACKAGES = ("experimental", "kernels", "movingavrg", "normalization", "optimizers")
_DEVICE_PACKAGES = ("core", "distributed", "hpu", "utils")
_OUR_PACKAGES = {
    **{f"habana_frameworks.torch.hpex.{name}": f"hpex_hidet.{name}" for name in _KERNEL_PACKAGES},
    **{f"habana_frameworks.torch.{name}": f"hpex_hidet.{name}" for name in _DEVICE_PACKAGES},
    "intel_transformer_engine": "hpex_hidet.experimental.transformer_engine",
    "torch.hpu": "hpex_hidet.hpu",
}


def _our_name(name: str) -> str | None:
    for theirs, ours in _OUR_PACKAGES.items():
        if name == theirs or name.startswith(f"{theirs}."):
            return ours + name.removeprefix(theirs)
    return None


class _Loader(Loader):
    def exec_module(self, placeholder: ModuleType) -> None:
        share_modules(placeholder.__name__)


def find(name: str, path: object) -> ModuleSpec | None:
    if (ours := _our_name(name)) and (spec := importlib.util.find_spec(ours)):
        return ModuleSpec(name, _Loader(), origin=spec.origin, is_package=bool(spec.submodule_search_locations))
    return None


def share_modules(theirs: str) -> None:
    """Imports our module for one of Intel's names, and enters it and its submodules under that name."""
    ours = importlib.import_module(str(_our_name(theirs))).__name__
    # Importing `kernels.FusedSDPA` anew would replace the class of that name with its module.
    for name, module in list(sys.modules.items()):
        if name == ours or name.startswith(f"{ours}."):
            sys.modules[theirs + name.removeprefix(ours)] = module


def import_attribute(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: its submodules load when they are first used."""
    if name.startswith("_") or not importlib.util.find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
