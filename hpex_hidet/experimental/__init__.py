"""Gaudi's `hpex.experimental`. Its submodule loads when it is first used."""

from hpex_hidet import _lazy

__all__ = ["transformer_engine"]
__getattr__, __dir__ = _lazy.submodules(__name__, __all__)
