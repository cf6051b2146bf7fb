"""The graph of one call: recorded while the call runs as usual, and then replayed in its place."""

import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hpex_hidet.hpu.graphs import _backward
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._cuda import Runner
from hpex_hidet.hpu.graphs._program import Program, spans
from hpex_hidet.hpu.graphs._recorder import UNSEEN_WRITE, Recorder
from hpex_hidet.hpu.graphs._state import State
from hpex_hidet.hpu.graphs._tape import Layout, NotCapturableError, Ref, Slot, is_plain, storage_key
from hpex_hidet.hpu.graphs._trees import Builder, Tree

Unused = Literal["none", "zeros", "error"]
"""What an argument or parameter gets that requires a gradient, if the results do not depend on it."""


class SideEffectError(NotCapturableError):
    """One that may not come again, such as filling a cache."""


class RecordedCall:
    """Runs the function. `result` is just what it returned, whether or not a graph can be made of it."""

    def __init__(
        self, function: Callable[..., Any], module: torch.nn.Module | None, arguments: Arguments, undoes: bool
    ) -> None:
        self.module, self.arguments = module, arguments
        self.state = State([module, function, *arguments.tree.callables])
        self.first_node = torch._C._autograd._get_sequence_nr()
        self.histories = [tensor.grad_fn for tensor in arguments.tensors]
        self.recorder = Recorder(undoes=undoes)
        with self.recorder.recording():
            self.result = function(*arguments.args, **arguments.kwargs)

    def check(self) -> Tree:
        """Returns the result's tree, if a replay would do all that the call did."""
        recorder, arguments = self.recorder, self.arguments
        if reasons := [*recorder.fatal, *recorder.frozen, *recorder.needs_python]:
            raise NotCapturableError(reasons[0])
        if not arguments.are_unchanged():
            raise NotCapturableError("it changes an object among its arguments, as a growing cache does")
        if any(tensor.grad_fn is not old for tensor, old in zip(arguments.tensors, self.histories, strict=True)):
            raise NotCapturableError("it changes an argument in place, and that needs a gradient")
        if not self.state.is_unchanged():
            raise SideEffectError("it sets an attribute or a variable, which a replay would not")
        tree = Tree(self.result, after=arguments.tree, kept=self.state.ids)
        if not all(map(is_plain, tree.tensors)):
            raise NotCapturableError("it returns a tensor that is not a plain dense one")
        self._check_origins(tree.tensors)
        if not any(tensor.requires_grad for tensor in tree.tensors):
            self._check_nothing_escapes(tree.tensors)
        elif self.state.has_hooks_inside(self.module):
            raise NotCapturableError("a submodule has hooks, and gradients are on")
        return tree

    def _check_origins(self, outputs: Sequence[Tensor]) -> None:
        known = set(map(storage_key, [*self.state.tensors, *self.arguments.tensors]))
        slots = self.recorder.slots
        strays = [slot for tensor, slot, _ in self.recorder.outsiders if tensor() is None and slot.layout.size]
        if any(key not in known and key not in slots for key in map(storage_key, outputs)) or any(
            slot.key not in known for slot in strays
        ):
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


class CallGraph:
    """A replay's tensors are called bases: one for each storage of the arguments, then one for each of the results."""

    def __init__(self, call: RecordedCall, unused: Unused) -> None:
        tree, recorder = call.check(), call.recorder
        self._state, self._outline = call.state, tree.outline
        inputs = self._bind_arguments(call)
        outputs = list(map(recorder.ref, tree.tensors))
        made = list(dict.fromkeys(ref.slot for ref in outputs if ref.slot.held is None))
        self._plan_outputs(inputs, made, outputs)
        saved = self._plan_backward(call, tree.tensors, inputs, unused)

        program = Program(recorder.steps, inputs, made + saved)
        needs_host = recorder.needs_host + [
            f"it returns a tensor on {s.device}" for s in made if s.device.type == "cpu"
        ]
        needs_host = needs_host if len(program.devices) > 1 else recorder.needs_host
        self._runner = Runner(program, spans(inputs, recorder.steps), needs_host, lent=len(saved))
        self._saved_count, self._loan, self._lock = len(saved), StorageWeakRef(torch.UntypedStorage()), threading.Lock()
        self._watch(call, inputs)
        self._recorded: list[Tensor] | None = [_as_recorded(slot) for slot in made + saved]

    def _bind_arguments(self, call: RecordedCall) -> list[Ref]:
        """An argument that the module also holds is part of the graph, as the tape cannot tell the two uses apart."""
        tensors, held = call.arguments.tensors, set(map(storage_key, call.state.tensors))
        groups = call.arguments.by_storage()
        self._pinned = {n: tensors[n] for group in groups for n in group if storage_key(tensors[n]) in held}
        self._base_numbers = [group[0] for group in groups if group[0] not in self._pinned]
        inputs = [call.recorder.ref(tensors[number]) for number in self._base_numbers]
        starts = {ref.slot: ref.layout.first_byte for ref in inputs}
        for step in call.recorder.steps:
            if any(ref.layout.first_byte < starts.get(ref.slot, 0) for ref in step.operands()):
                raise NotCapturableError("it reads an argument's storage from before the argument's start")
        self._written_numbers = [n for n, t in enumerate(tensors) if call.recorder.ref(t).slot.is_written]
        return inputs

    def _plan_outputs(self, inputs: list[Ref], made: list[Slot], outputs: list[Ref]) -> None:
        bases = [*inputs, *(Ref(slot, slot.layout) for slot in made)]
        places = {ref.slot: (number, ref.layout) for number, ref in enumerate(bases)}
        self._outputs: list[tuple[int, Layout, Layout] | Tensor] = []
        self._is_base: list[bool] = []
        for ref in outputs:
            if ref.slot in places:
                number, layout = places[ref.slot]
                self._outputs.append((number, ref.layout, layout))
                self._is_base.append(ref.slot.held is None and ref.layout == layout and bases[number] is not _TAKEN)
                bases[number] = _TAKEN if self._is_base[-1] else bases[number]
            else:
                self._outputs.append(_as_recorded(ref.slot, ref.layout))
                self._is_base.append(False)

    def _plan_backward(
        self, call: RecordedCall, outputs: list[Tensor], inputs: list[Ref], unused: Unused
    ) -> list[Slot]:
        """Returns the storages that the forward pass must save."""
        self._differentiable = [number for number, output in enumerate(outputs) if output.requires_grad]
        self._backwards: dict[tuple[int, ...], _backward.Backward] = {}
        if not self._differentiable:
            return []
        roots, slots = [outputs[number] for number in self._differentiable], call.recorder.slots
        sources = self._find_sources(call, roots, inputs, unused)
        recordings = _backward.record(roots, sources) if sources else {}
        read = {key for recording in recordings.values() for key in recording.recorder.slots}
        saved = [slot for slot in slots.values() if slot.held is None and slot.key in read]
        self._carried_inputs = [number for number, ref in enumerate(inputs) if ref.slot.key in read]
        carried = {ref.slot.key: ref.layout for ref in inputs if ref.slot.key in read}
        carried |= {slot.key: slot.layout for slot in saved}
        self._backwards = {used: _backward.Backward(each, carried, len(saved)) for used, each in recordings.items()}

        # Autograd checks that these have not changed by the time of the backward pass.
        self._checked_leaves = [tensor for tensor in call.state.tensors if storage_key(tensor) in read]
        self._checked_outputs = [number for number, output in enumerate(outputs) if storage_key(output) in read]
        self._shapes = [(root.shape, root.dtype, root.device) for root in roots]
        return saved

    def _find_sources(self, call: RecordedCall, roots: list[Tensor], inputs: list[Ref], unused: Unused) -> list[Tensor]:
        """The tensors that get a gradient: first arguments, and then leaves such as parameters."""
        tensors, slots = call.arguments.tensors, call.recorder.slots
        given = {n: t for n, t in enumerate(tensors) if t.requires_grad and n not in self._pinned}
        found = _backward.reached(roots, list(given.values()), call.first_node)
        self._reached_by = [set(map(id, _backward.reached([r], list(given.values()), call.first_node))) for r in roots]
        named = {f"argument tensor {number}": tensor for number, tensor in given.items()}
        named |= {f"parameter {n}": p for n, p in call.module.named_parameters()} if call.module else {}
        idle = {name: t for name, t in named.items() if t.requires_grad and not any(t is other for other in found)}
        if idle and unused == "error":
            raise RuntimeError(f"{next(iter(idle))} requires a gradient but gets none; pass allow_unused_input=True")
        found += idle.values() if unused == "zeros" else ()

        numbers, bound = {id(tensor): number for number, tensor in given.items()}, {ref.slot for ref in inputs}
        self._source_numbers = [numbers[id(tensor)] for tensor in found if id(tensor) in numbers]
        self._leaves = [
            leaf
            for leaf in found
            if id(leaf) not in numbers
            and ((slot := slots.get(storage_key(leaf))) is None or (slot.held is not None and slot not in bound))
        ]
        sources = [*(tensors[number] for number in self._source_numbers), *self._leaves]
        self._reached_by = [{n for n, source in enumerate(sources) if id(source) in ids} for ids in self._reached_by]
        self._fills_zeros = unused == "zeros"
        self._source_shapes = [(source.shape, source.dtype, source.device) for source in sources]
        _backward.check_independent(sources)
        return sources

    def _watch(self, call: RecordedCall, inputs: list[Ref]) -> None:
        slots, bound = call.recorder.slots, {ref.slot for ref in inputs}
        held = [tensor for tensor in call.state.tensors if storage_key(tensor) in slots or tensor.requires_grad]
        held += [t for ref, slot, _ in call.recorder.outsiders if slot not in bound and (t := ref()) is not None]
        self._state.keep_only(held)
        self._written_held = [t for t in self._state.tensors if (s := slots.get(storage_key(t))) and s.is_written]
        self._written_keys = set(map(storage_key, self._written_held))
        # Batch norm writes its statistics without a new version, and so must we: it has saved them for backward.
        self._written_held = [] if self._backwards else self._written_held

    @property
    def has_backward(self) -> bool:
        return bool(self._backwards)

    def serves(self, arguments: Arguments) -> bool:
        """Whether it is still right for arguments with the recorded key."""
        tensors = arguments.tensors
        if self._pinned and any(tensors[number] is not tensor for number, tensor in self._pinned.items()):
            return False
        if self._written_keys and any(storage_key(tensors[n]) in self._written_keys for n in self._base_numbers):
            return False
        return self._state.is_unchanged()

    def __call__(self, arguments: Arguments) -> Any:
        """The first time, the recording has done the work already."""
        tensors = arguments.tensors
        if self._backwards:
            sources = [*(tensors[number] for number in self._source_numbers), *self._leaves]
            outputs = _Replay.apply(self, arguments, *sources)
        else:
            outputs = self._views(self._run(tensors, may_graph=True))
        return Builder(arguments.tree.objects, outputs).build(self._outline)

    def _run(self, tensors: Sequence[Tensor], *, may_graph: bool) -> list[Tensor]:
        inputs = [tensors[number] for number in self._base_numbers]
        if self._recorded is not None:
            made, self._recorded = self._recorded, None
            return inputs + made
        made = self._runner.run(inputs) if may_graph else self._runner.program(inputs)
        if self._written_numbers or self._written_held:
            torch.autograd.graph.increment_version([*(tensors[n] for n in self._written_numbers), *self._written_held])
        return inputs + made

    def _views(self, bases: list[Tensor]) -> list[Tensor]:
        return [
            plan.detach()
            if isinstance(plan, Tensor)
            else bases[plan[0]]
            if is_base
            else plan[1].beside(bases[plan[0]], plan[2])
            for plan, is_base in zip(self._outputs, self._is_base, strict=True)
        ]

    def _borrow(self) -> Tensor | None:
        """A CUDA graph saves into the same memory each time. This token says that a backward pass still needs it."""
        with self._lock:
            if not self._runner.uses_cuda or self._recorded is not None or not self._loan.expired():
                return None
            token = torch.empty(1, device="cpu")
            self._loan = StorageWeakRef(token.untyped_storage())
            return token

    def forward(self, ctx: Any, arguments: Arguments) -> tuple[Tensor, ...]:
        token = self._borrow()
        bases = self._run(arguments.tensors, may_graph=token is not None)
        outputs = self._views(bases)
        carried = [*(bases[number] for number in self._carried_inputs), *bases[len(bases) - self._saved_count :]]
        ctx.carried_count = len(carried)
        ctx.save_for_backward(*carried, *self._checked_leaves, *(outputs[n] for n in self._checked_outputs), token)
        ctx.mark_non_differentiable(*(output for n, output in enumerate(outputs) if n not in self._differentiable))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    def backward(self, ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise RuntimeError("an HPU graph has no second derivative: create_graph=True needs an uncaptured call")
        saved, incoming = ctx.saved_tensors, [grads[number] for number in self._differentiable]
        used = tuple(number for number, grad in enumerate(incoming) if grad is not None)
        recorded = used if used in self._backwards else tuple(range(len(incoming)))
        given = [_zeros(*self._shapes[n]) if (grad := incoming[n]) is None else grad for n in recorded]
        gradients = self._backwards[recorded](given, saved[: ctx.carried_count], is_graphed=saved[-1] is not None)
        reached = set().union(*(self._reached_by[number] for number in used))
        gradients = [gradient if number in reached else None for number, gradient in enumerate(gradients)]
        if self._fills_zeros:
            return [_zeros(*shape) if g is None else g for g, shape in zip(gradients, self._source_shapes, strict=True)]
        return gradients


_TAKEN: Any = object()


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _as_recorded(slot: Slot, layout: Layout | None = None) -> Tensor:
    storage = slot.storage()
    assert storage is not None
    return (layout or slot.layout).over(storage)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: CallGraph, arguments: Arguments, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        return graph.forward(ctx, arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.graph.backward(ctx, grads)
