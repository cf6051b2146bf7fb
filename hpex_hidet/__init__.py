"""Intel Gaudi's PyTorch extension for NVIDIA GPUs and x86-64 CPUs, with its kernels written in Hidet Script.

Importing this package changes nothing in torch, and each submodule loads when it is first used.
"""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpex_hidet._placement import Accelerator, place
    from hpex_hidet.script import custom_op

__version__ = "0.1.0"
__all__ = [
    "Accelerator",
    "compiler",
    "core",
    "custom_op",
    "distributed",
    "experimental",
    "functional",
    "gaudi",
    "hpu",
    "integrations",
    "kernels",
    "movingavrg",
    "normalization",
    "optimizers",
    "place",
    "script",
    "tuning",
    "utils",
]
_HOMES = {"Accelerator": "_placement", "custom_op": "script", "place": "_placement"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# In Gaudi mode, importing torch imports our submodules, so it must not be left to one that is half loaded.
if os.environ.get("PT_HPU_AUTOLOAD") != "0" and importlib.util.find_spec("_hpex_hidet_autoload"):
    importlib.import_module("torch")
