"""Makes an op of another compiler's CPU kernel, so that a tape sees it and a native replay can call it directly."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.shortcuts import FixedLaunch
from hpex_hidet.hpu.graphs._native.library import library

_WORDS = 128  # of a `ForeignCall` in `foreign.h`

_from_python: dict[int, Callable[..., None]] = {}
"""By the C function's address."""


def _run(address: int, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
    _from_python[address](*tensors, *sizes)


_library = torch.library.Library("hpex_hidet_graphs", "DEF")
_library.define("call_foreign(int address, Tensor(a!)[] tensors, int[] sizes) -> ()")
_library.impl("call_foreign", _run, "CPU")
OP = torch.ops.hpex_hidet_graphs.call_foreign.default


def as_op(address: int, from_python: Callable[..., None]) -> Callable[[Sequence[Tensor], Sequence[int]], None]:
    """The C function takes a pointer for each tensor and then the sizes. `from_python` calls it with those."""
    _from_python[address] = from_python
    return lambda tensors, sizes: OP(address, tensors, sizes)


def fixed_launch(arguments: tuple[Any, ...]) -> FixedLaunch | None:
    address, tensors, sizes = arguments
    if (spare := _WORDS - 1 - len(tensors) - len(sizes)) < 0:
        return None
    packed = struct.pack(f"Q{8 * len(tensors)}x{len(sizes)}q{8 * spare}x", address, *sizes)
    return FixedLaunch(ctypes.cast(library().call_foreign, ctypes.c_void_p).value or 0, packed, [None, *tensors], ())
