"""Cuts a recorded backward pass down to what autograd would run if only some outputs had a gradient.

Sending zeros through the rest would not do, as zero times an infinite derivative is NaN.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs._tape import Layout, Slot, Step, leaves


class NodeSteps(NamedTuple):
    """What one autograd node put on the tape. The steps between two nodes add gradients up."""

    outputs: set[int]
    """The numbers of the call's outputs from which a gradient reaches it."""
    steps: range
    gradients: list[Slot]


def _zeros(layout: Layout, device: torch.device) -> Tensor:
    flat = torch.zeros(layout.end_byte // layout.dtype.itemsize, dtype=layout.dtype, device=device)
    return flat.as_strided(layout.size, layout.stride, layout.offset)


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
            kept += [Step(_zeros, (slot.layout, slot.device), {}, slot) for slot in made & needed]
        elif number in busy or (made | changed) & needed:
            kept.append(step)
            needed.update(ref.slot for ref in step.operands())
    return kept[::-1]
