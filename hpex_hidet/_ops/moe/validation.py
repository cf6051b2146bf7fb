"""The names here serve both callers: `functional.mixture_of_experts` and Gaudi's operator."""

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import MOST_EXPERTS, Activation
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.moe.arguments import NOT_MATRICES, Backward, Mixture
from hpex_hidet._ops.moe.reference import by_expert

ACTIVATIONS: tuple[Activation, ...] = typing.get_args(Activation)
GAUDIS_ACTIVATIONS: tuple[Activation, ...] = "gelu", "relu", "silu"
GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0


def check_activation(
    activation: object, allowed: Sequence[Activation] = ACTIVATIONS, error: type[Exception] = ValueError
) -> None:
    if activation not in allowed:
        raise error(f"activation must be {' or '.join(map(repr, allowed))}, got {activation!r}")


def gate_constants(activation: str, alpha: object, limit: object) -> tuple[float, float]:
    if activation != "clamped_swiglu":
        if alpha is not None or limit is not None:
            raise ValueError(f"alpha and limit need activation='clamped_swiglu', got {activation!r}")
        return 0.0, 0.0
    steepness = GPT_OSS_ALPHA if alpha is None else checks.real_number("alpha", alpha)
    bound = GPT_OSS_LIMIT if limit is None else checks.real_number("limit", limit)
    if not bound > 0:
        raise ValueError(f"limit must be positive, got {limit}")
    return float(steepness), float(bound)


def check_dense(x: object, ids: object, router_weights: object) -> None:
    checks.is_tensor("hidden_states", x)
    checks.is_tensor("expert_routing_table", ids)
    checks.is_tensor("router_weights", router_weights)


def as_list(name: str, value: object) -> Sequence[Tensor]:
    """As the ops take it. A stack stays whole, since a view of each of its matrices would take longer than decoding."""
    if isinstance(value, Tensor):
        checks.is_tensor(name, value)
        if value.dim() != 3:
            raise ValueError(f"{name} must have a matrix for each expert, got a tensor of shape {list(value.shape)}")
        return [value]
    if not isinstance(value, (list, tuple, torch.nn.ParameterList)):
        raise TypeError(f"{name} must be a list of matrices or a stack of them, got {type(value).__name__}")
    for matrix in value:
        if not isinstance(matrix, Tensor):
            raise TypeError(f"{name} must hold tensors, got {type(matrix).__name__}")
    if len(value) and value[0].dim() != 2:
        raise ValueError(f"{name} must hold matrices, got a tensor of shape {list(value[0].shape)}")
    return list(value)


def as_stack(name: str, bias: object, experts: int, width: int, x: Tensor) -> Tensor:
    """A bias for each expert, which is small enough to copy."""
    if isinstance(bias, (list, tuple, torch.nn.ParameterList)):
        if len(bias) != experts:
            raise ValueError(f"{name} must have a vector for each of the {experts} experts, got {len(bias)}")
        for number, vector in enumerate(bias):
            _check_bias(f"vector {number} of {name}", vector, (width,), x)
        return torch.stack([*bias])
    return _check_bias(name, bias, (experts, width), x)


def _check_bias(name: str, bias: Any, shape: tuple[int, ...], x: Tensor) -> Tensor:
    checks.is_tensor(name, bias)
    checks.has_shape(name, bias, shape)
    checks.has_dtype(name, bias, checks.FLOATS if autocast_dtype(x) else (x.dtype,))
    checks.is_beside(name, bias, x)
    return bias


def check_count(name: str, matrices: Sequence[Tensor], experts: int) -> None:
    if (count := len(by_expert(matrices))) != experts:
        raise ValueError(f"{name} must have a matrix for each of the {experts} experts, got {count}")


def _check_matrices(name: str, matrices: Sequence[Tensor], experts: int, shape: tuple[int, ...], x: Tensor) -> None:
    check_count(name, matrices, experts)
    dtype, device, is_stack = x.dtype, x.device, by_expert(matrices) is not matrices
    shape = (experts, *shape) if is_stack else shape
    for number, matrix in enumerate(matrices):
        if matrix.shape != shape or matrix.dtype is not dtype or matrix.device != device:
            culprit = name if is_stack else f"matrix {number} of {name}"
            checks.has_shape(culprit, matrix, shape)
            checks.has_dtype(culprit, matrix, (dtype,))
            checks.is_beside(culprit, matrix, x)


def inner_size(gate: Sequence[Tensor], up: Sequence[Tensor], permuted: bool) -> int:
    return gate[0].shape[-2 if permuted else -1] // (1 if up else 2)


def check_gating(x: Tensor, gate: Sequence[Tensor], up: Sequence[Tensor], permuted: bool, activation: str) -> int:
    """Gives the number of experts."""
    check_activation(activation)
    checks.has_dtype("hidden_states", x)
    if x.dim() != 2:
        raise ValueError(f"hidden_states must have shape [tokens, hidden], got {list(x.shape)}")
    name, experts = "gate (w1)" if up or not gate else "w12", len(by_expert(gate))
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"{name} must have from 1 to {MOST_EXPERTS} experts, got {experts}")
    outputs = inner_size(gate, up, permuted) * (1 if up else 2)
    shape = (outputs, x.shape[1]) if permuted else (x.shape[1], outputs)
    _check_matrices(name, gate, experts, shape, x)
    if up:
        _check_matrices("up (w2)", up, experts, shape, x)
    return experts


def _check_routing(x: Tensor, ids: Tensor, router_weights: Tensor) -> None:
    checks.has_dtype("expert_routing_table", ids, (torch.int64, torch.int32))
    if ids.dim() != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(f"expert_routing_table must have shape [{x.shape[0]}, top_k], got {list(ids.shape)}")
    checks.has_dtype("router_weights", router_weights)
    checks.has_shape("router_weights", router_weights, ids.shape)
    checks.is_beside("expert_routing_table", ids, x)
    checks.is_beside("router_weights", router_weights, x)


def _check_like(name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor is not None:
        checks.has_shape(name, tensor, shape)
        checks.has_dtype(name, tensor, (x.dtype,))
        checks.is_beside(name, tensor, x)


def _check_either_pass(call: Mixture | Backward, x: Tensor) -> tuple[int, int]:
    """Gives the number of experts, and their inner width."""
    experts = check_gating(x, call.gate, call.up, call.permuted, call.activation)
    hidden, inner = x.shape[1], inner_size(call.gate, call.up, call.permuted)
    _check_matrices("down (w3)", call.down, experts, (hidden, inner) if call.permuted else (inner, hidden), x)
    _check_routing(x, call.ids, call.router_weights)
    _check_like("down_bias", call.down_bias, (experts, hidden), x)
    if call.interleaved and call.up:
        raise ValueError("interleaved outputs must be those of one matrix, so up must be empty")
    return experts, inner


def check_mixture(call: Mixture) -> None:
    experts, inner = _check_either_pass(call, call.x)
    _check_like("the bias of gate and up", call.gating_bias, (experts, 2 * inner), call.x)


def check_backward(call: Backward) -> int:
    """Gives the number of experts."""
    experts, inner = _check_either_pass(call, call.grad)
    _check_like("projections", call.projections, (*call.ids.shape, 2 * inner), call.grad)
    _check_like("x", call.x, call.grad.shape, call.grad)
    downs_from = NOT_MATRICES + len(call.gate) + len(call.up)
    if len(call.wanted) != downs_from + len(call.down):
        raise ValueError(f"wanted must have {downs_from + len(call.down)} entries, got {len(call.wanted)}")
    if call.x is None and any(call.wanted[NOT_MATRICES:downs_from]):
        raise ValueError("the gradients of gate and up need x, got None")
    return experts
