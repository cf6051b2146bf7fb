"""Activation checkpointing that leaves FP8's scales as they would be without it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch.utils.checkpoint
from torch.distributed import ProcessGroup

from hpex_hidet.experimental.transformer_engine import _context
from hpex_hidet.experimental.transformer_engine._arguments import check_callable

__all__ = ["activation_checkpointing", "checkpoint", "is_fp8_activation_recompute_enabled"]


@contextmanager
def activation_checkpointing() -> Iterator[None]:
    """A context manager and a decorator, for code that is run once without gradients and then again with them.

    Checkpoints that recompute during backward, as torch's do, are recognised without it too.
    """
    _context.thread.checkpointing += 1
    try:
        yield
    finally:
        _context.thread.checkpointing -= 1


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether the caller is inside `activation_checkpointing` or `checkpoint`."""
    return _context.thread.checkpointing > 0


def _may_be_a_group(value: object) -> bool:
    return value is None or isinstance(value, ProcessGroup)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: object = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, run again in backward with the same FP8 settings and random states.

    Each rank keeps its own arguments whole, so `distribute_saved_activations` and `tp_group` change nothing.
    As in NVIDIA's early releases, those two may come before `args`, with `get_rng_state_tracker` between them.
    """
    if len(args) > 3 and isinstance(args[0], bool) and callable(args[1]) and _may_be_a_group(args[2]):
        get_rng_state_tracker, args = args[1], args[3:]
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    check_callable("get_rng_state_tracker", get_rng_state_tracker)
    region, count, names = replace(_context.current()), len(args), tuple(kwargs)
    tracker = get_rng_state_tracker() if get_rng_state_tracker else None
    random_states = None if tracker is None else tracker.get_states()
    has_run = False

    def run(*values: Any) -> Any:
        nonlocal has_run
        with activation_checkpointing(), ExitStack() as as_at_first:
            if has_run:
                as_at_first.enter_context(_context.inside(replace(region)))
            if has_run and tracker is not None:
                as_at_first.callback(tracker.set_states, tracker.get_states())
                tracker.set_states(dict(random_states or {}))
            has_run = True
            return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return torch.utils.checkpoint.checkpoint(run, *args, *kwargs.values(), use_reentrant=use_reentrant)
