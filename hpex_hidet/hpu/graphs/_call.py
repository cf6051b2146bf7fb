"""Records one call of a module or function, and judges whether a replay could stand for it."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._readers import is_watched_code
from hpex_hidet.hpu.graphs._recorder import UNSEEN_WRITE, Recorder
from hpex_hidet.hpu.graphs._state import State
from hpex_hidet.hpu.graphs._tape import NotCapturableError, is_plain, storage_key
from hpex_hidet.hpu.graphs._tracing import Tracer
from hpex_hidet.hpu.graphs._trees import Tree


class SideEffectError(NotCapturableError):
    """One that may not come again, such as filling a cache."""


class RecordedCall:
    """Runs the function. `result` is just what it returned, whether or not a graph can be made of it."""

    def __init__(
        self, function: Callable[..., Any], module: torch.nn.Module | None, arguments: Arguments, undoes: bool
    ) -> None:
        self.module, self.arguments = module, arguments
        modes = torch.overrides._get_current_function_mode_stack()
        self.state = State([module, function, *arguments.tree.callables, *filter(is_watched_code, modes)])
        self.tracer = Tracer(self.state.add_code)
        self.first_node = torch._C._autograd._get_sequence_nr()
        self._histories = [tensor.grad_fn for tensor in arguments.tensors]
        self.recorder = Recorder(undoes=undoes)
        with self.recorder.recording(), self.tracer:
            self.result = function(*arguments.args, **arguments.kwargs)

    def check(self) -> Tree:
        """Returns the result's tree, if a replay would do all that the call did."""
        recorder, arguments = self.recorder, self.arguments
        if reasons := [*recorder.fatal, *recorder.frozen, *recorder.needs_python]:
            raise NotCapturableError(reasons[0])
        if not arguments.are_unchanged():
            raise NotCapturableError("it changes an object among its arguments, as a growing cache does")
        if any(tensor.grad_fn is not old for tensor, old in zip(arguments.tensors, self._histories, strict=True)):
            raise NotCapturableError("it changes an argument in place, and that needs a gradient")
        if self.state.unwatchable:
            raise NotCapturableError(f"its code names {self.state.unwatchable}, which cannot be watched for changes")
        if self.state.has_changed():
            raise SideEffectError("it sets an attribute or a variable, which a replay would not")
        tree = Tree(self.result, after=arguments.tree, kept=self.state.ids)
        if not all(map(is_plain, tree.tensors)):
            raise NotCapturableError("it returns a tensor that is not a plain dense one")
        self._check_origins(tree.tensors)
        if not any(tensor.requires_grad for tensor in tree.tensors):
            self._check_nothing_escapes(tree.tensors)
        elif self.state.has_hooks_inside(self.module):
            raise NotCapturableError("a submodule has hooks, and gradients are on")
        if self.tracer.has_written:
            raise SideEffectError("it prints, logs or writes to a file, which a replay would not")
        return tree

    def _check_origins(self, outputs: Sequence[Tensor]) -> None:
        known = set(map(storage_key, [*self.state.tensors, *self.arguments.tensors]))
        slots = self.recorder.slots
        strays = {slot.key for tensor, slot, _ in self.recorder.outsiders if tensor() is None and slot.layout.size}
        strays |= {key for key in map(storage_key, outputs) if key not in slots}
        if strays - known:
            raise NotCapturableError("a tensor is made out of its sight, as on another thread")
        if any(self.recorder.ref(tensor).slot.is_blank for tensor in outputs):
            raise NotCapturableError(UNSEEN_WRITE)

    def _check_nothing_escapes(self, outputs: Sequence[Tensor]) -> None:
        returned = set(map(storage_key, outputs))
        others = [slot for slot in self.recorder.slots.values() if slot.held is None and slot.key not in returned]
        if any(slot.storage() is not None for slot in others):
            gc.collect()
            if any(slot.storage() is not None for slot in others):
                raise SideEffectError("it keeps a tensor somewhere besides its results, which a replay would not")
