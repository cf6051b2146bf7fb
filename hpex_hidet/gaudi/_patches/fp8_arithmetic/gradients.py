"""Autograd adds up gradients in C++, behind the hooks. While some may be FP8, backward passes go by way of Python."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpex_hidet.hpu._untraced import never_compiled


class _Mark:
    """Hangs on a node of autograd's graph through which an FP8 gradient will pass."""


_marks = weakref.WeakSet[_Mark]()


class _ThroughPython(TorchDispatchMode):
    """Each op then meets the hook on `torch.ops.aten`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


@functools.cache
def _watch_backward_passes() -> None:
    """Not at the start, so that other programs pay nothing for it."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def run_backward(*arguments: Any, **keywords: Any) -> Any:
        if not _marks:
            return original(*arguments, **keywords)
        with _ThroughPython():
            return original(*arguments, **keywords)

    autograd._engine_run_backward = never_compiled(run_backward)


def expected(tensor: Tensor) -> Tensor:
    """For a tensor that was cast to or from FP8. It is returned."""
    node: Any = tensor.grad_fn
    if node is not None:
        _watch_backward_passes()
        _marks.add(node.metadata.setdefault("fp8", _Mark()))
    return tensor
