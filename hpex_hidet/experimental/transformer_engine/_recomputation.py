"""Pairs each forward pass that checkpointing repeats with the first one, whose scales it must use.

A module may run many times before backward, which may then come in any order. So a first pass is filed under the
checkpoint that it ran in, and is forgotten when autograd drops that.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd.function import FunctionCtx

from hpex_hidet.experimental.transformer_engine._context import thread
from hpex_hidet.experimental.transformer_engine._scaler import Step
from hpex_hidet.hpu.graphs._state import Unwatched

_MOST_BY_HAND = 256  # nothing tells that one of these will never be repeated
_TORCHS_MODULE = "torch.utils.checkpoint"


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def _pack_hooks() -> list[Any]:
    """Innermost first. Torch shows only the top of their stack."""
    autograd, pairs = torch._C._autograd, []
    try:
        while pair := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            pairs.append(pair)
    finally:
        for pair in reversed(pairs):
            autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs]


def _enclosed(hook: Any, name: str) -> Any:
    """A variable of one of the hooks of torch's `checkpoint`, or else None."""
    hook = inspect.unwrap(hook)
    if getattr(hook, "__module__", None) != _TORCHS_MODULE or name not in hook.__code__.co_freevars:
        return None
    return hook.__closure__[hook.__code__.co_freevars.index(name)].cell_contents


def _non_reentrant_checkpoints() -> tuple[list[object], object | None]:
    """Those in their first pass, and the one whose recomputation they lie in.

    Torch's are known by their frames and others by their hooks. Both live as long as the tensors they stand in for.
    """
    starting: list[object] = []
    for hook in _pack_hooks():
        if reference := _enclosed(hook, "target_frame_ref"):
            return starting, reference()
        if "checkpoint" in getattr(hook, "__qualname__", ""):
            starting.append(_enclosed(hook, "frame") or hook)
    return starting, None


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


def _running_functions() -> Iterator[FunctionCtx]:
    """The contexts of the autograd Functions whose `forward` is running."""
    for frame in _frames():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, FunctionCtx):
                yield first


def _reentrant_checkpoints() -> Iterable[FunctionCtx]:
    """Torch tells only that there is one, by turning forward gradients off."""
    return () if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() else _running_functions()


def _is_in_a_checkpoint() -> bool:
    """Also in one that will repeat nothing, as gradients were off when it began."""
    is_torchs = any(frame.f_globals.get("__name__") == _TORCHS_MODULE for frame in _frames())
    return is_torchs or any(_running_functions()) or bool(_non_reentrant_checkpoints()[0])


@dataclass
class _Passes:
    """One module's in one checkpoint. None is a pass with FP8 off."""

    first_node: int
    steps: list[Step | None] = field(default_factory=list)
    backward: int = -1
    repeated: int = 0

    def take(self) -> Step | None:
        if self.backward != (current := torch._C._current_graph_task_id()):
            self.backward, self.repeated = current, 0
        self.repeated += 1
        return self.steps[(self.repeated - 1) % len(self.steps)]


class FirstPasses(Unwatched):
    def __init__(self) -> None:
        self._by_context, self._by_hook = WeakKeyDictionary[object, _Passes](), WeakKeyDictionary[object, _Passes]()
        self._by_hand = deque[Step](maxlen=_MOST_BY_HAND)

    def __reduce__(self) -> tuple[Any, ...]:
        return FirstPasses, ()

    def remember(self, step: Step | None) -> None:
        """If a checkpoint will repeat the pass."""
        places: list[tuple[Any, object]] = [(self._by_context, context) for context in _reentrant_checkpoints()]
        places += [(self._by_hook, checkpoint) for checkpoint in _non_reentrant_checkpoints()[0]]
        for filed, checkpoint in places:
            filed.setdefault(checkpoint, _Passes(torch._C._autograd._get_sequence_nr())).steps.append(step)

    def remember_by_hand(self, step: Step) -> None:
        """If the pass, which has ended, is one that its caller will repeat."""
        if thread.checkpointing and not step.is_repeat and not torch.is_grad_enabled() and not _is_in_a_checkpoint():
            self._by_hand.append(step)

    def find(self) -> list[Step | None]:
        """The first pass of which this one is a repeat, or nothing."""
        if is_in_backward() and (passes := self._of_current_node()):
            first = passes.take()
        elif thread.checkpointing and self._by_hand and torch.is_grad_enabled() and not _non_reentrant_checkpoints()[0]:
            first = self._by_hand.popleft()
        else:
            return []
        return [first and replace(first, is_repeat=True)]

    def _of_current_node(self) -> _Passes | None:
        if recomputed := _non_reentrant_checkpoints()[1]:
            return self._by_hook.get(recomputed)
        if (node := torch._C._current_autograd_node()) is None:
            return None
        by_context = self._by_context.get(node) if isinstance(node, FunctionCtx) else None
        if by_context or not _pack_hooks():
            return by_context
        # Nodes are numbered as they are made, and the one that wants a tensor lies in the checkpoint that has it.
        earlier = [passes for passes in self._by_hook.values() if passes.first_node <= node._sequence_nr()]
        return earlier[-1] if earlier else next(iter(self._by_hook.values()), None)
