"""Your own kernels, in Hidet Script, on torch tensors. Importing this module imports Hidet."""

import typing as _typing

from hpex_hidet.script import _hidet  # noqa: F401  # first, for it alone imports Hidet without side effects

# isort: split
from hpex_hidet.script import _argmax, _atomics, _print, _scans  # noqa: F401  # they fill the tables of built-ins
from hpex_hidet.script._custom_op import custom_op
from hpex_hidet.script._drawing import draw
from hpex_hidet.script._errors import KernelError
from hpex_hidet.script._foreign import advice as _advice
from hpex_hidet.script._kernel import Kernel, kernel
from hpex_hidet.script._random import new_seed, rand, randint, randn
from hpex_hidet.script._safety.faults import synchronize
from hpex_hidet.script._tiles.vocabulary import arange, full, where, zeros
from hpex_hidet.script._vocabulary import (
    argmax,
    argmin,
    atomic_add,
    atomic_cas,
    atomic_max,
    atomic_min,
    blocks,
    ceil_div,
    lanes,
    parallel,
    register_tensor,
    repeat,
    scan,
    shared_tensor,
    shuffle_xor,
    spatial,
    syncthreads,
    unrolled,
)

__all__ = [
    "Kernel",
    "KernelError",
    "arange",
    "argmax",
    "argmin",
    "atomic_add",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "blocks",
    "ceil_div",
    "custom_op",
    "draw",
    "full",
    "kernel",
    "lanes",
    "new_seed",
    "parallel",
    "rand",
    "randint",
    "randn",
    "register_tensor",
    "repeat",
    "scan",
    "shared_tensor",
    "shuffle_xor",
    "spatial",
    "synchronize",
    "syncthreads",
    "unrolled",
    "where",
    "zeros",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{_advice(name)}")
