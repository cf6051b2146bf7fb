"""Records the backward pass of a recorded call, by running it on zeros and undoing what it wrote."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from hpex_hidet.hpu.graphs._pruning import NodeSteps, pruned
from hpex_hidet.hpu.graphs._recorder import IN_BACKWARD, Recorder
from hpex_hidet.hpu.graphs._tape import NotCapturableError, Ref, Slot, Step, is_plain, storage_key

_MOST_SINGLE_OUTPUTS = 3
_MOST_ENTANGLED_OUTPUTS = 4
_LINEAR_NODES = "Split", "UnsafeSplit", "Unbind"

Reach = dict[Node, dict[int, set[int]]]
"""For each result of each node, the numbers of the outputs that depend on it."""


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


def check_may_get_none(sources: Sequence[Tensor]) -> None:
    """Autograd visits all that lies before a graph's node. A hook would get None there, and a Function zeros."""
    nodes = (node for node, _ in _upstream(_edges(sources), set()))
    has_function = any(hasattr(node, "_forward_cls") and not hasattr(node, "replay_backward") for node in nodes)
    if has_function or any(source._backward_hooks for source in sources):
        raise NotCapturableError(
            "only some of its outputs depend on a tensor that has a hook, or comes from a Function"
        )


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
    steps: list[Step]
    slots: dict[int, Slot]
    needs_host: list[str]
    incoming: list[Ref]
    gradients: list[Ref | None]
    nodes: list[NodeSteps]

    def only_from(self, used: Sequence[int], reached: set[int]) -> "Trial":
        """For gradients from the outputs `used`, which depend on the sources `reached`. The others take zeros."""
        gradients = [ref if number in reached else None for number, ref in enumerate(self.gradients)]
        steps = pruned(self.steps, self.nodes, used, [ref.slot for ref in gradients if ref])
        return self._replace(steps=steps, gradients=gradients)


@contextmanager
def _nodes_noted(reach: Reach, recorder: Recorder, incoming: Sequence[Tensor]) -> Iterator[list[NodeSteps]]:
    nodes, starts, given = list[NodeSteps](), list[int](), set(map(storage_key, incoming))

    def is_kept(gradient: Tensor | None) -> bool:
        if gradient is None or not is_plain(gradient) or storage_key(gradient) in given:
            return False
        return recorder.ref(gradient).slot.held is not None

    def after(outputs: set[int], gradients: Sequence[Any], _: object) -> tuple[Tensor | None, ...]:
        own = tuple(g.clone() if is_kept(g) else g for g in gradients)  # what forward worked out cannot become zeros
        slots = [recorder.ref(g).slot for g in own if g is not None and is_plain(g)]
        nodes.append(NodeSteps(outputs, range(starts.pop(), len(recorder.steps)), slots))
        return own

    with ExitStack() as hooks:
        for node, results in reach.items():
            hooks.enter_context(node.register_prehook(lambda _: starts.append(len(recorder.steps))))
            hooks.enter_context(node.register_hook(partial(after, set().union(*results.values()))))
        yield nodes


def _trial(outputs: Sequence[Tensor], sources: Sequence[Tensor], reach: Reach) -> Trial:
    zeros = [torch.zeros(output.shape, dtype=output.dtype, device=output.device) for output in outputs]
    # Given tensors, `grad` would turn off the mode that watches Python.
    roots, ends = ([get_gradient_edge(tensor) for tensor in tensors] for tensors in (outputs, sources))
    recorder = Recorder(undoes=True)
    try:
        with (
            _hooks_silenced(sources),
            _nodes_noted(reach, recorder, zeros) as nodes,
            torch._C._DisableAutocast(),
            torch.autograd.set_multithreading_enabled(False),  # so that its Python is seen on a GPU too
            recorder.recording(),
        ):
            gradients = _owned(torch.autograd.grad(roots, ends, zeros, retain_graph=True, allow_unused=True), recorder)
    except Exception as error:
        raise NotCapturableError(f"its backward pass failed in a trial: {str(error).partition(chr(10))[0]}") from None
    if reasons := [*recorder.fatal, *recorder.frozen, *(r for r in recorder.needs_python if r != IN_BACKWARD)]:
        raise NotCapturableError(f"in its backward pass {reasons[0]}")
    refs = [None if gradient is None else recorder.ref(gradient) for gradient in gradients]
    return Trial(recorder.steps, recorder.slots, recorder.needs_host, list(map(recorder.ref, zeros)), refs, nodes)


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


def _reach(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> Reach:
    reach: Reach = defaultdict(lambda: defaultdict(set))
    stops = set(_edges(sources))
    for number, root in enumerate(_edges(outputs)):
        for node, result in _upstream([root], stops):
            if (node, result) not in stops and node.next_functions:
                reach[node][result].add(number)
    return reach


def _takes_zeros_for_none(node: Node) -> bool:
    """Some do not: `eigh` leaves out a term for unused eigenvectors, which zeros can turn into NaN."""
    if (function := getattr(node, "_forward_cls", None)) is None:
        return node.name().startswith(_LINEAR_NODES)
    if function.__module__.startswith("hpex_hidet."):
        return True
    codes = [getattr(method, "__code__", None) for method in (function.forward, function.setup_context)]
    return all(code and "set_materialize_grads" not in code.co_names for code in codes)


def _are_entangled(reach: Reach) -> bool:
    """Whether a node may run other steps, and not just fewer, when some outputs have no gradient."""
    forks = (node for node, results in reach.items() if len(set(map(frozenset, results.values()))) > 1)
    return not all(map(_takes_zeros_for_none, forks))


def trials(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> dict[tuple[int, ...], Trial]:
    """For a gradient from every output, and from each of the first few alone: a loss often comes with its logits.

    Any other choice of outputs is cut from the first trial, or where that would be wrong has a trial too.
    """
    every = tuple(range(len(outputs)))
    choices: list[tuple[int, ...]] = [(number,) for number in every[:_MOST_SINGLE_OUTPUTS] if len(every) > 1]
    reach = _reach(outputs, sources) if len(every) > 2 else {}
    if _are_entangled(reach):
        if len(every) > _MOST_ENTANGLED_OUTPUTS:
            raise NotCapturableError(f"its backward pass depends on which of its {len(every)} outputs are used")
        choices = [used for count in every[1:] for used in combinations(every, count)]
    whole = _trial(outputs, sources, reach)
    return {every: whole} | {used: _trial([outputs[number] for number in used], sources, {}) for used in choices}
