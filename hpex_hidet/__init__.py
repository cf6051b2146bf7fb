"""Intel Gaudi's fused PyTorch kernels for NVIDIA GPUs and x86-64 CPUs, written in Hidet Script.

Importing this package does nothing else: each submodule loads when it is first used.
"""

import importlib
from types import ModuleType

__version__ = "0.1.0"
__all__ = ["functional", "hpu", "integrations", "kernels", "movingavrg", "normalization", "optimizers"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
