"""The backward pass of a call's graph."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs import _trial
from hpex_hidet.hpu.graphs._call import RecordedCall
from hpex_hidet.hpu.graphs._cuda import Runner
from hpex_hidet.hpu.graphs._program import Program, spans
from hpex_hidet.hpu.graphs._tape import Layout, NotCapturableError, Ref, storage_key

_MOST_PRUNED_PASSES = 32

Unused = Literal["none", "zeros", "error"]
"""What an argument or parameter gets that requires a gradient, if the results do not depend on it."""


class _Shape(NamedTuple):
    size: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=self.dtype, device=self.device)


def _shapes(tensors: Sequence[Tensor]) -> list[_Shape]:
    return [_Shape(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


class _Pass:
    """For gradients from one choice of outputs. The last `borrowed` of `carried` lie in the forward graph's memory."""

    def __init__(self, trial: _trial.Trial, carried: Sequence[tuple[int, Layout]], borrowed: int) -> None:
        steps, slots, needs_host, incoming, gradients, _ = trial
        self._incoming = [ref.layout for ref in incoming]
        self._taken = [number for number, (key, _) in enumerate(carried) if key in slots]
        inputs = incoming + [Ref(slots[key], layout) for key, layout in carried if key in slots]
        self._is_given = [ref is not None for ref in gradients]
        program = Program(steps, inputs, [ref for ref in gradients if ref])
        borrowed = sum(number >= len(carried) - borrowed for number in self._taken)
        self._runner = Runner(program, spans(inputs, steps), needs_host, borrowed=borrowed)
        for ref in inputs:  # so that a trial that is kept keeps no activations
            ref.slot.held = torch.UntypedStorage()

    def __call__(self, incoming: Sequence[Tensor], carried: Sequence[Tensor], is_graphed: bool) -> list[Tensor | None]:
        inputs = [*map(_laid_out, incoming, self._incoming), *map(carried.__getitem__, self._taken)]
        written = self._runner.program.written
        for number in written:  # neither the caller's gradient nor a second backward pass may see the change
            inputs[number] = Layout.of(inputs[number]).over(inputs[number].untyped_storage().clone())
        made = iter((self._runner.run if is_graphed and not written else self._runner.run_op_by_op)(inputs))
        return [next(made) if is_given else None for is_given in self._is_given]


def _laid_out(tensor: Tensor, dense: Layout) -> Tensor:
    """Even the stride of an axis of one element can decide the layout of a kernel's result."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    tensor = tensor.contiguous()
    return tensor if tensor.stride() == dense.stride else tensor.as_strided(dense.size, dense.stride)


class Backward:
    """`arguments` are the numbers of the call's tensors that may differ in a replay, and `inputs` their storages."""

    def __init__(
        self, call: RecordedCall, outputs: Sequence[Tensor], arguments: list[int], inputs: list[Ref], unused: Unused
    ) -> None:
        self.differentiable = [number for number, output in enumerate(outputs) if output.requires_grad]
        roots = [outputs[number] for number in self.differentiable]
        given = {number: t for number in arguments if (t := call.arguments.tensors[number]).requires_grad}
        reached = [_trial.reached([root], list(given.values()), call.first_node) for root in roots]
        self._find_sources(call, given, {id(t): t for each in reached for t in each}, inputs, unused)
        sources = self.sources(call.arguments.tensors)
        _trial.check_independent(sources)
        numbers = {id(source): number for number, source in enumerate(sources)}
        self._reached = [{numbers[id(tensor)] for tensor in each if id(tensor) in numbers} for each in reached]
        self._root_shapes, self._zero_shapes = _shapes(roots), _shapes(sources) if unused == "zeros" else None

        always = set.intersection(*self._reached)
        _trial.check_may_get_none([sources[number] for number in set.union(*self._reached) - always])
        with call.tracer:
            trials = _trial.trials(roots, sources) if sources else {}
        if call.tracer.has_written or call.state.unwatchable:
            raise NotCapturableError("its backward pass prints, writes, or names what cannot be watched for changes")
        self.read = {key for trial in trials.values() for key in trial.slots}
        """The storages that it needs."""
        self.saved = [slot for slot in call.recorder.slots.values() if slot.held is None and slot.key in self.read]
        self.saved_inputs = [number for number, ref in enumerate(inputs) if ref.slot.key in self.read]
        carried = [inputs[number] for number in self.saved_inputs] + [Ref(slot, slot.layout) for slot in self.saved]
        self._carried = [(ref.slot.key, ref.layout) for ref in carried]
        self._passes = {used: _Pass(trial, self._carried, len(self.saved)) for used, trial in trials.items()}
        self._whole = trials[tuple(range(len(roots)))] if 0 < len(trials) < 2 ** len(roots) - 1 else None
        self._pruned: dict[tuple[int, ...], _Pass] = {}

    def _find_sources(
        self, call: RecordedCall, given: dict[int, Tensor], found: dict[int, Tensor], inputs: list[Ref], unused: Unused
    ) -> None:
        named = {f"argument tensor {number}": tensor for number, tensor in given.items()}
        named |= {f"parameter {name}": param for name, param in call.module.named_parameters()} if call.module else {}
        idle = {name: tensor for name, tensor in named.items() if tensor.requires_grad and id(tensor) not in found}
        if idle and unused == "error":
            raise RuntimeError(f"{next(iter(idle))} requires a gradient but gets none: pass allow_unused_input=True")
        if unused == "zeros":
            found |= {id(tensor): tensor for tensor in idle.values()}

        # A leaf that the call made for itself has no one to read its gradient.
        passing = {key for key, slot in call.recorder.slots.items() if slot.held is None}
        passing |= {ref.slot.key for ref in inputs}
        self._numbers = [number for number, tensor in given.items() if id(tensor) in found]
        self._leaves = [tensor for tensor in found.values() if storage_key(tensor) not in passing]

    def sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What gets a gradient: some of a call's tensors, and then leaves such as parameters."""
        return [*map(tensors.__getitem__, self._numbers), *self._leaves]

    def _pruned_pass(self, used: tuple[int, ...]) -> _Pass:
        if (found := self._pruned.get(used)) is None:
            assert self._whole is not None
            if len(self._pruned) >= _MOST_PRUNED_PASSES:
                self._pruned.clear()
            trial = self._whole.only_from(used, set().union(*(self._reached[number] for number in used)))
            found = self._pruned[used] = _Pass(trial, self._carried, len(self.saved))
        return found

    def __call__(
        self, grads: Sequence[Tensor | None], carried: Sequence[Tensor], is_graphed: bool
    ) -> list[Tensor | None]:
        if len(grads) == 1 and grads[0] is not None and (whole := self._passes.get((0,))) and not self._zero_shapes:
            return whole(grads, carried, is_graphed)  # type: ignore[arg-type]
        incoming = [grads[number] for number in self.differentiable]
        used = tuple(number for number, grad in enumerate(incoming) if grad is not None)
        if used in self._passes:
            gradients = self._passes[used]([grad for grad in incoming if grad is not None], carried, is_graphed)
        elif used:
            given = [shape.zeros() if g is None else g for g, shape in zip(incoming, self._root_shapes, strict=True)]
            gradients = self._pruned_pass(used)(given, carried, is_graphed)
        else:
            gradients = [None] * (len(self._numbers) + len(self._leaves))
        if self._zero_shapes:
            return [shape.zeros() if g is None else g for g, shape in zip(gradients, self._zero_shapes, strict=True)]
        return gradients
