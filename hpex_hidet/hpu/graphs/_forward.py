"""The graph that stands for a recorded call."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.autograd import for_plain_tensors
from hpex_hidet._runtime import card
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._backward import Backward, Unused
from hpex_hidet.hpu.graphs._call import RecordedCall
from hpex_hidet.hpu.graphs._cuda import Runner
from hpex_hidet.hpu.graphs._program import Program, spans
from hpex_hidet.hpu.graphs._tape import Layout, NotCapturableError, Ref, Slot, leaves, storage_key
from hpex_hidet.hpu.graphs._trees import build

Bases = Sequence[Tensor]
"""A replay's tensors, one for each storage: the arguments', the results', and those saved for backward."""


def _view_of_base(number: int, layout: Layout, recorded: Layout, bases: Bases) -> Tensor:
    return layout.beside(bases[number], recorded)


def _view_of_held(tensor: Tensor, bases: Bases) -> Tensor:
    return tensor.detach()


def _output_picker(outputs: list[Ref], inputs: list[Ref], made: list[Slot]) -> Callable[[Bases], Sequence[Tensor]]:
    """Outputs share memory with each other, with the arguments and with the module just as they did in the call."""
    own = [Ref(slot, slot.layout) for slot in made]
    if outputs == own:
        return itemgetter(slice(len(inputs), len(inputs) + len(own)))
    places = {ref.slot: (number, ref.layout) for number, ref in enumerate(inputs + own)}
    unclaimed, makers = set(own), list[Callable[[Bases], Tensor]]()
    for ref in outputs:
        if ref in unclaimed:
            unclaimed.remove(ref)
            makers.append(itemgetter(places[ref.slot][0]))
        elif ref.slot in places:
            number, recorded = places[ref.slot]
            makers.append(partial(_view_of_base, number, ref.layout, recorded))
        else:
            makers.append(partial(_view_of_held, ref.slot.tensor(ref.layout)))
    return lambda bases: [make(bases) for make in makers]


class CallGraph:
    def __init__(self, call: RecordedCall, unused: Unused) -> None:
        tree, recorder = call.check(), call.recorder
        self._outline, inputs = tree.outline, self._bind_arguments(call)
        outputs = list(map(recorder.ref, tree.tensors))
        made = list(dict.fromkeys(ref.slot for ref in outputs if ref.slot.held is None))
        self._pick_outputs = _output_picker(outputs, inputs, made)

        self.was_replayed = False
        self.backward: Backward | None = None
        if any(tensor.requires_grad for tensor in tree.tensors):
            free = [number for number in range(len(call.arguments.tensors)) if number not in self._pinned]
            self.backward = Backward(call, tree.tensors, free, inputs, unused)
        saved, read = (self.backward.saved, self.backward.read) if self.backward else ([], set())
        self._watch(call, inputs, read)
        self._constant_outputs = [number for number, tensor in enumerate(tree.tensors) if not tensor.requires_grad]
        self._checked_outputs = [number for number, ref in enumerate(outputs) if ref.slot.key in read]

        needs_host = [f"it returns a tensor on {slot.device}" for slot in made if slot.device != card.device()]
        program = Program(recorder.steps, inputs, [Ref(slot, slot.layout) for slot in made + saved])
        self._runner = Runner(program, spans(inputs, recorder.steps), recorder.needs_host + needs_host, lent=len(saved))
        constants = leaves(Tensor, [step.args for step in recorder.steps])
        self.own_bytes = self._state.copied_bytes + sum(tensor.nbytes for tensor in constants)
        """What it keeps that other graphs do not share."""
        self.held_bytes = {storage_key(t): t.untyped_storage().nbytes() for t in self._state.tensors}
        self._recorded: list[Tensor] | None = [slot.tensor() for slot in made + saved]

    def _bind_arguments(self, call: RecordedCall) -> list[Ref]:
        """An argument that the module also holds is pinned to the graph, as the tape cannot tell its two uses apart."""
        tensors, held = call.arguments.tensors, set(map(storage_key, call.state.tensors))
        self._pinned = {number: tensor for number, tensor in enumerate(tensors) if storage_key(tensor) in held}
        self._base_numbers = [group[0] for group in call.arguments.by_storage() if group[0] not in self._pinned]
        self._written_numbers = [n for n, tensor in enumerate(tensors) if call.recorder.ref(tensor).slot.is_written]
        inputs = [call.recorder.ref(tensors[number]) for number in self._base_numbers]
        starts = {ref.slot: ref.layout.first_byte for ref in inputs}
        operands = (ref for step in call.recorder.steps for ref in step.operands())
        if any(ref.layout.first_byte < starts.get(ref.slot, 0) for ref in operands):
            raise NotCapturableError("it reads an argument's storage from before the argument's start")
        return inputs

    def _watch(self, call: RecordedCall, inputs: list[Ref], read_by_backward: set[int]) -> None:
        slots, bound = call.recorder.slots, {ref.slot for ref in inputs}
        held = [tensor for tensor in call.state.tensors if storage_key(tensor) in slots or tensor.requires_grad]
        held += [t for ref, slot, _ in call.recorder.outsiders if slot not in bound and (t := ref()) is not None]
        self._state = call.state
        self._state.keep_only(held)
        self._written_keys = {key for key, s in slots.items() if s.is_written and s.held is not None and s not in bound}
        self._checked_held = [t for t in self._state.tensors if storage_key(t) in read_by_backward]
        # Batch norm saves its statistics for backward, and so writes them without a new version.
        self._versioned = [t for t in self._state.tensors if storage_key(t) in self._written_keys - read_by_backward]

    def serves(self, arguments: Arguments) -> bool:
        """Whether it is still right for arguments with the recorded key."""
        tensors = arguments.tensors
        if self._pinned and any(tensors[number] is not tensor for number, tensor in self._pinned.items()):
            return False
        if self._written_keys and any(storage_key(tensors[n]) in self._written_keys for n in self._base_numbers):
            return False
        return not self._state.has_changed()

    def is_stale(self) -> bool:
        return self._state.has_changed()

    def __call__(self, arguments: Arguments) -> Any:
        if self.backward:
            outputs = _apply_replay(self, arguments, *self.backward.sources(arguments.tensors))
        else:
            bases = self._run(arguments.tensors, may_graph=True)
            outputs = self._pick_outputs(bases)
        return build(self._outline, arguments.objects, outputs)

    def _run(self, tensors: Sequence[Tensor], *, may_graph: bool) -> Bases:
        inputs = [*map(tensors.__getitem__, self._base_numbers)]
        if self._recorded is not None:  # the first time, the recording has done the work
            made, self._recorded = self._recorded, None
            return inputs + made
        made = self._runner.run(inputs) if may_graph else self._runner.run_op_by_op(inputs)
        if self._written_numbers or self._versioned:
            torch.autograd.graph.increment_version([*map(tensors.__getitem__, self._written_numbers), *self._versioned])
        return inputs + made

    def forward(self, ctx: Any, arguments: Arguments) -> tuple[Tensor, ...]:
        assert self.backward
        # A CUDA graph saves into the same memory each time, so that is lent until autograd drops this token.
        token = self._runner.borrow() if self._recorded is None and self._runner.uses_cuda else None
        bases = self._run(arguments.tensors, may_graph=token is not None)
        outputs = tuple(self._pick_outputs(bases))
        carried = [*map(bases.__getitem__, self.backward.saved_inputs), *bases[len(bases) - len(self.backward.saved) :]]
        # The rest are saved only so that autograd raises if they have changed in place by then.
        ctx.save_for_backward(*carried, *self._checked_held, *map(outputs.__getitem__, self._checked_outputs), token)
        if self._constant_outputs:
            ctx.mark_non_differentiable(*map(outputs.__getitem__, self._constant_outputs))
        ctx.set_materialize_grads(False)
        ctx.replay_backward = self.backward
        return outputs


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: CallGraph, arguments: Arguments, *sources: Tensor) -> tuple[Tensor, ...]:
        return graph.forward(ctx, arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("an HPU graph has no second derivative: create_graph=True needs an uncaptured call")
        saved = ctx.saved_tensors
        return None, None, *ctx.replay_backward(grads, saved, is_graphed=saved[-1] is not None)


_apply_replay = for_plain_tensors(_Replay.apply)
