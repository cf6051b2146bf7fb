"""Step boundaries. Ops are launched as they are called, so there is never pending work for one to launch."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from torch.compiler import is_dynamo_compiling

from hpex_hidet.hpu import synchronize
from hpex_hidet.hpu._backends import heap
from hpex_hidet.hpu.metrics._automatic import after_each_step
from hpex_hidet.utils.internal import is_lazy

_closures: deque[Callable[[], object]] = deque()


def mark_step(device_str: str = "", sync: bool = False) -> None:
    """Waits for the card if `sync`, then runs the step's closures. `device_str` has no meaning: there is one card.

    Inside `torch.compile` it does nothing, and does not break the graph.
    """
    if is_dynamo_compiling():
        return
    if sync:
        synchronize()
    if _closures:
        _run_closures()
    if perf_counter() >= heap.next_look:
        heap.look()
    for dump in after_each_step:
        dump()


def iter_mark_step(device_str: str = "") -> None:
    mark_step(device_str)


def _run_closures() -> None:
    """A closure that another queues waits for the next step, and so do those behind one that raises."""
    for _ in range(len(_closures)):
        try:
            closure = _closures.popleft()
        except IndexError:  # a `mark_step` in a closure, or on another thread, took the rest
            return
        closure()


def add_step_closure(closure: Callable[..., object], args: Iterable[Any] = ()) -> None:
    """Has the next `mark_step` call `closure(*args)`, after those added before it. Eager mode calls it at once."""
    if not callable(closure):
        raise TypeError(f"closure must be callable, got {type(closure).__name__}")
    if not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple of arguments, got {type(args).__name__}")
    if is_lazy():
        _closures.append(partial(closure, *args))
    else:
        closure(*args)
