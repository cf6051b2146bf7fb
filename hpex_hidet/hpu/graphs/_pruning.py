"""Cuts a recorded backward pass down to what autograd would run if only some outputs had a gradient.

Sending zeros through the rest would not do, as zero times an infinite derivative is NaN.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from hpex_hidet.hpu.graphs._tape import Slot, Step, leaves


class NodeSteps(NamedTuple):
    """What one autograd node put on the tape. The steps between two nodes add gradients up."""

    outputs: set[int]
    """The numbers of the call's outputs from which a gradient reaches it."""
    steps: range
    gradients: list[Slot]


def _zeros(slot: Slot) -> Step:
    like = torch.empty(0, dtype=slot.layout.dtype, device=slot.device)
    elements = slot.layout.end_byte // like.itemsize
    return Step(torch.ops.aten.new_zeros.default, (like, [elements]), {}, slot, gives_storage=True)


def pruned(steps: Sequence[Step], nodes: list[NodeSteps], used: Collection[int], results: list[Slot]) -> list[Step]:
    """An idle node hands on zeros. Its steps stay only if others need them, as where it recomputes a checkpoint."""
    idle_nodes = [node for node in nodes if node.outputs.isdisjoint(used)]
    idle = {number for node in idle_nodes for number in node.steps}
    busy = {number for node in nodes for number in node.steps} - idle
    zero = {slot for node in idle_nodes for slot in node.gradients}
    needed, kept = set(results), list[Step]()
    for number, step in reversed(list(enumerate(steps))):
        made = set(leaves(Slot, step.results))
        changed = {slot for slot in step.written if number not in idle or (slot.held is None and slot not in zero)}
        if made & zero:
            kept += map(_zeros, made & needed)
        elif number in busy or (made | changed) & needed:
            kept.append(step)
            needed.update(ref.slot for ref in step.operands())
    return kept[::-1]
