"""Mixtures of experts."""

from collections.abc import Sequence

from torch import Tensor

from hpex_hidet._ops.moe import op as _moe
from hpex_hidet._ops.moe import validation as _moe_validation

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
) -> Tensor:
    """For each token x, the weighted sum of `down(activation(gate(x)) * up(x))` over the experts that it is routed to.

    `hidden_states` is `[tokens, hidden]`. The table of expert ids and `router_weights` are `[tokens, top_k]`, and an id
    that names no expert adds nothing. `gate`, `up` and `down` have a matrix for each expert, shaped as `nn.Linear`'s,
    in a list or a stack. `activation` is "silu", "gelu" or "relu". There is no gradient: a backward pass raises.
    """
    _moe_validation.check_dense(hidden_states, expert_routing_table, router_weights)
    _moe_validation.check_activation(activation)
    named = {"gate": gate, "up": up, "down": down}
    lists = [_moe_validation.as_list(name, value) for name, value in named.items()]
    _moe_validation.check_count("up", lists[1], len(gate))
    x, lists = _moe.with_autocast(hidden_states, *lists)
    return _moe.mixture_op(x, expert_routing_table, router_weights, *lists, True, activation, 0)
