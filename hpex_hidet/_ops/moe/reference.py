"""The ops' definitions. `arguments` says what they take."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpex_hidet._ops._core import fallback
from hpex_hidet._ops._core.reference import widened
from hpex_hidet._ops.moe.arguments import Backward

Experts = Sequence[Tensor] | Tensor


def by_expert(listed: Sequence[Tensor]) -> Experts:
    return listed[0] if len(listed) == 1 and listed[0].dim() == 3 else listed


def gated(
    projections: Tensor, activation: str, interleaved: bool = False, alpha: float = 0, limit: float = 0
) -> Tensor:
    gate, up = (projections[..., ::2], projections[..., 1::2]) if interleaved else projections.tensor_split(2, -1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(gate * alpha) * (up.clamp(-limit, limit) + 1)
    if activation == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    return getattr(functional, activation)(gate) * up


def _by_output(lists: Sequence[Sequence[Tensor]], expert: int, permuted: bool) -> Tensor:
    """An expert's matrices as one, with a row for each output."""
    matrices = [by_expert(listed)[expert] for listed in lists if listed]
    return widened(torch.cat([matrix if permuted else matrix.T for matrix in matrices]))


def _projected(x: Tensor, matrix: Tensor, biases: Tensor | None = None, expert: int = 0) -> Tensor:
    product = widened(x) @ matrix.T
    return (product if biases is None else product + biases[expert]).to(x.dtype)


def mixture_with_projections(
    x: Tensor,
    ids: Tensor,
    router_weights: Tensor,
    gate: Sequence[Tensor],
    up: Sequence[Tensor],
    down: Sequence[Tensor],
    permuted: bool,
    activation: str,
    first_expert: int = 0,
    gating_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 0.0,
    limit: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The projections of a pair that names no expert may be anything."""
    y = widened(torch.zeros_like(x))
    projections = x.new_zeros(*ids.shape, 2 * down[0].shape[-1 if permuted else -2])
    for expert in range(len(by_expert(gate))):
        tokens, choices = torch.where(ids == first_expert + expert)
        if len(tokens):
            both = _projected(x[tokens], _by_output([gate, up], expert, permuted), gating_bias, expert)
            projections[tokens, choices] = both.detach()
            values = gated(both, activation, interleaved, alpha, limit)
            outputs = widened(_projected(values, _by_output([down], expert, permuted), down_bias, expert))
            y.index_add_(0, tokens, outputs * router_weights[tokens, choices, None].to(y.dtype))
    return y.to(x.dtype), projections


def mixture(*arguments: Any, **keywords: Any) -> Tensor:
    return mixture_with_projections(*arguments, **keywords)[0]


def backward(*arguments: Any) -> list[Tensor]:
    call = Backward(*arguments)
    grad, lists, experts = call.grad, (call.gate, call.up, call.down), len(by_expert(call.gate))
    dx, d_router = widened(torch.zeros_like(grad)), torch.zeros_like(call.router_weights)
    d_gating_bias, d_down_bias = (grad.new_zeros(experts, like.shape[-1]) for like in (call.projections, grad))
    d_gate, d_up, d_down = ([torch.zeros_like(matrix) for matrix in listed] for listed in lists)

    def gate(projections: Tensor) -> Tensor:
        return gated(projections, call.activation, call.interleaved, call.alpha, call.limit)

    def store(lists: Sequence[Sequence[Tensor]], expert: int, by_output: Tensor) -> None:
        for listed, part in zip(lists, by_output.tensor_split(len(lists)), strict=True):
            by_expert(listed)[expert].copy_(part if call.permuted else part.T)

    def rounded(tensor: Tensor) -> Tensor:
        return widened(tensor.to(grad.dtype))

    for expert in range(experts):
        tokens, choices = torch.where(call.ids == call.first_expert + expert)
        if not len(tokens):
            continue
        incoming, both = widened(grad[tokens]), widened(call.projections[tokens, choices])
        shares, values = call.router_weights[tokens, choices, None].to(incoming.dtype), gate(both)
        d_values = rounded(incoming @ _by_output([call.down], expert, call.permuted))
        through_bias = 0 if call.down_bias is None else incoming @ widened(call.down_bias[expert])
        d_router[tokens, choices] = ((d_values * values).sum(1) + through_bias).to(d_router.dtype)
        d_both = rounded(fallback.gradients_of(gate, [both], d_values * shares)[0])
        dx.index_add_(0, tokens, rounded(d_both @ _by_output(lists[:2], expert, call.permuted)))
        d_gating_bias[expert], d_down_bias[expert] = d_both.sum(0), (incoming * shares).sum(0)
        store([d_down], expert, incoming.T @ rounded(values * shares))
        if call.x is not None:
            store([d_gate, d_up] if d_up else [d_gate], expert, d_both.T @ widened(call.x[tokens]))
    return [*compress([dx.to(grad.dtype), d_router, d_gating_bias, d_down_bias, *d_gate, *d_up, *d_down], call.wanted)]


def peaks(x: Tensor, gate: Sequence[Tensor], up: Sequence[Tensor], permuted: bool, activation: str) -> Tensor:
    """Each expert's largest gated value, with its sign, over every token."""
    found = widened(x.new_empty(len(by_expert(gate))))
    for expert in range(len(found)):
        values = gated(_projected(x, _by_output([gate, up], expert, permuted)), activation)
        found[expert] = values.max() if values.numel() else 0.0
    return found
