"""Gaudi's `habana_frameworks.torch.utils`. Each submodule loads when it is first used."""

import importlib
from types import ModuleType

__all__ = ["debug", "distributed_utils", "experimental", "internal", "lib_utils", "library_loader"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
