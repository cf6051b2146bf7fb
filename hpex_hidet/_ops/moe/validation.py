"""The names here serve both callers: `functional.mixture_of_experts` and Gaudi's operator."""

import typing
from collections.abc import Sequence

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import MOST_EXPERTS, Activation
from hpex_hidet._ops import checks

ACTIVATIONS: tuple[Activation, ...] = typing.get_args(Activation)


def check_activation(activation: object, error: type[Exception] = ValueError) -> None:
    if activation not in ACTIVATIONS:
        raise error(f"activation must be {' or '.join(map(repr, ACTIVATIONS))}, got {activation!r}")


def check_dense(x: object, ids: object, router_weights: object) -> None:
    checks.is_tensor("hidden_states", x)
    checks.is_tensor("expert_routing_table", ids)
    checks.is_tensor("router_weights", router_weights)


def as_matrices(name: str, value: object) -> Sequence[Tensor]:
    """A list's matrices, or views of a stack's."""
    if isinstance(value, Tensor):
        checks.is_tensor(name, value)
        if value.dim() != 3:
            raise ValueError(f"{name} must have a matrix for each expert, got a tensor of shape {list(value.shape)}")
        return value.unbind()
    if not isinstance(value, (list, tuple, torch.nn.ParameterList)):
        raise TypeError(f"{name} must be a list of matrices or a stack of them, got {type(value).__name__}")
    for matrix in value:
        if not isinstance(matrix, Tensor):
            raise TypeError(f"{name} must hold tensors, got {type(matrix).__name__}")
    return list(value)


def check_count(name: str, matrices: Sequence[Tensor], experts: int) -> None:
    if len(matrices) != experts:
        raise ValueError(f"{name} must have a matrix for each of the {experts} experts, got {len(matrices)}")


def _check_matrices(name: str, matrices: Sequence[Tensor], experts: int, shape: tuple[int, ...], x: Tensor) -> None:
    check_count(name, matrices, experts)
    dtype, device = x.dtype, x.device
    for number, matrix in enumerate(matrices):
        if matrix.shape != shape or matrix.dtype is not dtype or matrix.device != device:
            checks.has_shape(f"matrix {number} of {name}", matrix, shape)
            checks.has_dtype(f"matrix {number} of {name}", matrix, (dtype,))
            checks.is_beside(f"matrix {number} of {name}", matrix, x)


def inner_size(gate: Sequence[Tensor], up: Sequence[Tensor], permuted: bool) -> int:
    return gate[0].shape[0 if permuted else 1] // (1 if up else 2)


def check_gating(x: Tensor, gate: Sequence[Tensor], up: Sequence[Tensor], permuted: bool, activation: str) -> None:
    check_activation(activation)
    checks.has_dtype("hidden_states", x)
    if x.dim() != 2:
        raise ValueError(f"hidden_states must have shape [tokens, hidden], got {list(x.shape)}")
    name = "gate (w1)" if up or not gate else "w12"
    if not 1 <= len(gate) <= MOST_EXPERTS:
        raise ValueError(f"{name} must have from 1 to {MOST_EXPERTS} experts, got {len(gate)}")
    if gate[0].dim() != 2:
        raise ValueError(f"{name} must hold matrices, got a tensor of shape {list(gate[0].shape)}")
    outputs = inner_size(gate, up, permuted) * (1 if up else 2)
    shape = (outputs, x.shape[1]) if permuted else (x.shape[1], outputs)
    _check_matrices(name, gate, len(gate), shape, x)
    if up:
        _check_matrices("up (w2)", up, len(gate), shape, x)


def check_down(x: Tensor, down: Sequence[Tensor], experts: int, inner: int, permuted: bool) -> None:
    _check_matrices("down (w3)", down, experts, (x.shape[1], inner) if permuted else (inner, x.shape[1]), x)


def check_routing(x: Tensor, ids: Tensor, router_weights: Tensor) -> None:
    checks.has_dtype("expert_routing_table", ids, (torch.int64, torch.int32))
    if ids.dim() != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(f"expert_routing_table must have shape [{x.shape[0]}, top_k], got {list(ids.shape)}")
    checks.has_dtype("router_weights", router_weights)
    checks.has_shape("router_weights", router_weights, ids.shape)
    checks.is_beside("expert_routing_table", ids, x)
    checks.is_beside("router_weights", router_weights, x)
