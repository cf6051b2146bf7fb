"""Mixtures of experts."""

import typing
from collections.abc import Sequence

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import Activation
from hpex_hidet._ops.moe import op, validation
from hpex_hidet._ops.moe.arguments import Mixture

__all__ = ["mixture_of_experts"]


def mixture_of_experts(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    gate: Tensor | Sequence[Tensor],
    up: Tensor | Sequence[Tensor],
    down: Tensor | Sequence[Tensor],
    *,
    activation: str = "silu",
    gate_bias: Tensor | Sequence[Tensor] | None = None,
    up_bias: Tensor | Sequence[Tensor] | None = None,
    down_bias: Tensor | Sequence[Tensor] | None = None,
    alpha: float | None = None,
    limit: float | None = None,
) -> Tensor:
    """For each token x, the weighted sum of `down(activation(gate(x)) * up(x))` over the experts that it is routed to.

    `hidden_states` is `[tokens, hidden]`. The table of expert ids and `router_weights` are `[tokens, top_k]`, and an id
    that names no expert adds nothing. `gate`, `up` and `down` have a matrix for each expert, shaped as `nn.Linear`'s,
    in a list or a stack. So does each bias have a vector.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "clamped_swiglu". The last is gpt-oss's: it makes
    `g * sigmoid(alpha * g) * (u + 1)` of `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`. By default `alpha`
    is 1.702 and `limit` is 7.
    """
    x = hidden_states
    validation.check_dense(x, expert_routing_table, router_weights)
    validation.check_activation(activation)
    alpha, limit = validation.gate_constants(activation, alpha, limit)
    gates, ups, downs = (validation.as_list(*named) for named in (("gate", gate), ("up", up), ("down", down)))
    validation.check_count("up", ups, experts := len(gate))

    gating_bias = None
    if gates and (gate_bias is not None or up_bias is not None):
        inner = gates[0].shape[-2]
        halves = [
            x.new_zeros(experts, inner) if bias is None else validation.as_stack(name, bias, experts, inner, x)
            for name, bias in (("gate_bias", gate_bias), ("up_bias", up_bias))
        ]
        gating_bias = torch.cat(halves, 1)
    down_stack = None if down_bias is None else validation.as_stack("down_bias", down_bias, experts, x.shape[-1], x)

    routed, kind = (x, expert_routing_table, router_weights), typing.cast(Activation, activation)
    return op.mixture(Mixture(*routed, gates, ups, downs, True, kind, 0, gating_bias, down_stack, False, alpha, limit))
