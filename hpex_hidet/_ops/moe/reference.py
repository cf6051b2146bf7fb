"""Each list holds a matrix for each expert, or one stack of them all.

An empty `up` means that each matrix of `gate` holds the gate's outputs and then the up projection's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hpex_hidet._ops._core.reference import widened

Experts = Sequence[Tensor] | Tensor


def by_expert(listed: Sequence[Tensor]) -> Experts:
    return listed[0] if len(listed) == 1 and listed[0].dim() == 3 else listed


def _projected(x: Tensor, matrix: Tensor, permuted: bool) -> Tensor:
    return (widened(x) @ widened(matrix.T if permuted else matrix)).to(x.dtype)


def _gated(x: Tensor, gate: Tensor, up: Tensor | None, permuted: bool, activation: str) -> Tensor:
    if up is None:
        gate, up = gate.tensor_split(2, 0 if permuted else 1)
    return getattr(functional, activation)(_projected(x, gate, permuted)) * _projected(x, up, permuted)


def mixture(
    x: Tensor,
    ids: Tensor,
    router_weights: Tensor,
    gate: Sequence[Tensor],
    up: Sequence[Tensor],
    down: Sequence[Tensor],
    permuted: bool,
    activation: str,
    first_expert: int,
) -> Tensor:
    y = widened(torch.zeros_like(x))
    gates, ups, downs = map(by_expert, (gate, up, down))
    for expert in range(len(gates)):
        tokens, choices = torch.where(ids == first_expert + expert)
        if len(tokens):
            gated = _gated(x[tokens], gates[expert], ups[expert] if up else None, permuted, activation)
            outputs = widened(_projected(gated, downs[expert], permuted))
            y.index_add_(0, tokens, outputs * router_weights[tokens, choices, None].to(y.dtype))
    return y.to(x.dtype)


def peaks(x: Tensor, gate: Sequence[Tensor], up: Sequence[Tensor], permuted: bool, activation: str) -> Tensor:
    """Each expert's largest gated value, with its sign, over every token."""
    gates, ups = by_expert(gate), by_expert(up)
    found = widened(x.new_empty(len(gates)))
    for expert in range(len(gates)):
        gated = _gated(x, gates[expert], ups[expert] if up else None, permuted, activation)
        found[expert] = gated.max() if gated.numel() else 0.0
    return found
