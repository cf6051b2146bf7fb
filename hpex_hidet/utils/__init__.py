"""Gaudi's `habana_frameworks.torch.utils`. Each submodule loads when it is first used."""

from hpex_hidet import _lazy

__all__ = ["debug", "distributed_utils", "experimental", "internal", "lib_utils", "library_loader"]
__getattr__, __dir__ = _lazy.submodules(__name__, __all__)
