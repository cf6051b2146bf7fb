"""`mixture_of_experts`. Its overloads share this function, and their arguments tell them apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import Activation
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.moe import validation
from hpex_hidet._ops.moe.arguments import Mixture
from hpex_hidet._ops.moe.op import mixture_op, peaks_op, with_autocast


def mixture_of_experts(hidden_states: Tensor, expert_routing_table: Tensor, router_weights: Tensor, *rest: Any) -> Any:
    if isinstance(rest[2], bool):  # `w12` and `w3`
        w12, w3, *options = rest
        return _mixture(hidden_states, expert_routing_table, router_weights, {"w12": w12, "w2": [], "w3": w3}, *options)
    w1, w2, w3, *options = rest
    validation.check_count("w2", w2, len(w1))
    return _mixture(hidden_states, expert_routing_table, router_weights, {"w1": w1, "w2": w2, "w3": w3}, *options)


def _mixture(
    x: Tensor,
    ids: Tensor,
    router_weights: Tensor,
    named: dict[str, Sequence[Tensor]],
    permuted_weights: bool,
    activation: Activation,
    experts_min: int,
    experts_max: int,
    measurement_mode: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    validation.check_activation(activation, validation.GAUDIS_ACTIVATIONS, RuntimeError)
    validation.check_dense(x, ids, router_weights)
    gate, up, down = (validation.as_list(name, matrices) for name, matrices in named.items())
    experts = len(gate)
    if not 0 <= experts_min <= checks.MAX_EXTENT or experts_max - experts_min + 1 != experts:
        raise ValueError(
            f"experts_min and experts_max must be the ids of the first and the last of the {experts} experts, counted "
            f"from 0; got {experts_min} and {experts_max}"
        )
    call = with_autocast(Mixture(x, ids, router_weights, gate, up, down, permuted_weights, activation, experts_min))
    y: Tensor = mixture_op(*call)
    if measurement_mode is None:
        return y
    if not measurement_mode:
        return y, y.new_zeros(experts, dtype=torch.promote_types(y.dtype, torch.float32))
    with torch.no_grad():
        return y, peaks_op(call.x, call.gate, call.up, permuted_weights, activation)
