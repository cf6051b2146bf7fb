"""Our kernels inside other libraries' models. Each submodule, and its library, loads when it is first used."""

from hpex_hidet import _lazy

__all__ = ["transformers"]
__getattr__, __dir__ = _lazy.submodules(__name__, __all__)
