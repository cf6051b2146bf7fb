"""Records the backward pass of a recorded call, by running it on zeros and undoing what it wrote."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from hpex_hidet.hpu.graphs._recorder import IN_BACKWARD, Recorder
from hpex_hidet.hpu.graphs._tape import NotCapturableError, Ref, Slot

_MOST_SINGLE_OUTPUTS = 3


def _upstream(edges: Iterable[tuple[Any, int]], stops: set[tuple[Node, int]]) -> Iterator[tuple[Any, int]]:
    """Each edge of the autograd graph from `edges` back to the leaves, or to `stops`."""
    pending, seen = list(edges), set()
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and edge not in seen:
            seen.add(edge)
            yield edge
            pending += () if edge in stops else node.next_functions


def _edges(tensors: Iterable[Tensor]) -> list[tuple[Node, int]]:
    return [(edge.node, edge.output_nr) for edge in map(get_gradient_edge, tensors)]


def reached(outputs: Sequence[Tensor], inputs: Sequence[Tensor], first_node: int) -> list[Tensor]:
    """The inputs and other leaves that the outputs depend on. The call's own nodes are numbered from `first_node`."""
    by_edge, found = dict(zip(_edges(inputs), inputs, strict=True)), []
    for edge in _upstream(_edges(outputs), set(by_edge)):
        if edge in by_edge or hasattr(edge[0], "variable"):
            found.append(by_edge[edge] if edge in by_edge else edge[0].variable)
        elif edge[0]._sequence_nr() < first_node:
            raise NotCapturableError("it uses a tensor with a history that is not among its arguments")
    return found


def check_independent(sources: Sequence[Tensor]) -> None:
    """Autograd would pass a gradient on from one to another, and then do so again outside the graph."""
    edges = _edges(sources)
    before = _upstream([edge for node, _ in edges for edge in node.next_functions], set())
    if not set(edges).isdisjoint(before):
        raise NotCapturableError("one of its arguments was computed from another, or from a parameter that it uses")
    if any(source.retains_grad for source in sources):
        raise NotCapturableError("one of its arguments retains its gradient")


@contextmanager
def _hooks_silenced(tensors: Sequence[Tensor]) -> Iterator[None]:
    """They will see the real gradients, outside the graph."""
    hooks = [(tensor._backward_hooks, dict(tensor._backward_hooks)) for tensor in tensors if tensor._backward_hooks]
    for own, _ in hooks:
        own.clear()
    try:
        yield
    finally:
        for own, saved in hooks:
            own.update(saved)


class Trial(NamedTuple):
    recorder: Recorder
    incoming: list[Ref]
    gradients: list[Ref | None]


def _trial(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> Trial:
    zeros = [torch.zeros(output.shape, dtype=output.dtype, device=output.device) for output in outputs]
    # Given tensors, `grad` would turn off the mode that watches Python.
    roots, ends = ([get_gradient_edge(tensor) for tensor in tensors] for tensors in (outputs, sources))
    recorder = Recorder(undoes=True)
    try:
        with _hooks_silenced(sources), torch._C._DisableAutocast(), recorder.recording():
            gradients = _owned(torch.autograd.grad(roots, ends, zeros, retain_graph=True, allow_unused=True), recorder)
    except Exception as error:
        raise NotCapturableError(f"its backward pass failed in a trial: {str(error).partition(chr(10))[0]}") from None
    if reasons := [*recorder.fatal, *recorder.frozen, *(r for r in recorder.needs_python if r != IN_BACKWARD)]:
        raise NotCapturableError(f"in its backward pass {reasons[0]}")
    refs = [None if gradient is None else recorder.ref(gradient) for gradient in gradients]
    return Trial(recorder, list(map(recorder.ref, zeros)), refs)


def _owned(gradients: Sequence[Tensor | None], recorder: Recorder) -> list[Tensor | None]:
    """Autograd may adopt a gradient as `.grad` and add to it, so each needs a storage of its own."""
    owned: list[Tensor | None] = []
    taken: set[Slot] = set()
    for gradient in gradients:
        if gradient is None or recorder.fatal:
            owned.append(None)
            continue
        slot = recorder.ref(gradient).slot
        owned.append(gradient.clone() if slot.held is not None or slot in taken else gradient)
        taken.add(slot)
    return owned


def trials(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> dict[tuple[int, ...], Trial]:
    """For a gradient from every output, and from each of the first few alone: a loss often comes with its logits."""
    every = tuple(range(len(outputs)))
    choices = dict.fromkeys([every, *((number,) for number in every[:_MOST_SINGLE_OUTPUTS])])
    return {used: _trial([outputs[number] for number in used], sources) for used in choices}
