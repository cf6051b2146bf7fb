"""Lets a training step's large results reuse each other's memory on the CPU.

Torch asks glibc for aligned blocks, and before 2.38 glibc looks for a hole a little larger than the block. So a freed
activation is of no use to the next one of its size, and a model's forward pass takes half as much again as it keeps.
With a few spare bytes, fewer each time, each hole fits those that follow.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_SIZES = range(1 << 20, 32 << 20)  # smaller holes find other uses, and larger blocks go back to the system
_STEP_BYTES, _STEPS = 256, 128


class _Thread(threading.local):
    spare_bytes: Iterator[int] | None = None


_thread = _Thread()


@contextmanager
def staggered(is_wanted: bool) -> Iterator[None]:
    """Not for code that is being recorded, as a graph expects each storage to have the same size again."""
    outer = _thread.spare_bytes
    _thread.spare_bytes = itertools.cycle(range(_STEPS * _STEP_BYTES, 0, -_STEP_BYTES)) if is_wanted else None
    try:
        yield
    finally:
        _thread.spare_bytes = outer


def maker_for(result: Tensor, make: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`make` takes an op's first argument, and gives an empty tensor like `result`."""
    if result.device.type != "cpu" or (own_bytes := result.untyped_storage().nbytes()) not in _SIZES:
        return make
    shape, strides, dtype, device = result.shape, result.stride(), result.dtype, result.device

    def make_staggered(first: Tensor) -> Tensor:
        if _thread.spare_bytes is None:
            return make(first)
        flat = torch.empty((own_bytes + next(_thread.spare_bytes)) // dtype.itemsize, dtype=dtype, device=device)
        flat[own_bytes // dtype.itemsize :].zero_()  # `torch.save` writes a whole storage
        return flat.as_strided_(shape, strides)

    return make_staggered
