"""Activations and gates."""

from torch import Tensor

from _hpex_kernels.activation.schedule import Kind
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.activation import activate

__all__ = ["geglu", "gelu", "relu", "silu", "swiglu"]


def _gelu_kind(approximate: str) -> Kind:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return "gelu" if approximate == "none" else "gelu_tanh"


def _gate(gate: Tensor, up: Tensor, kind: Kind) -> Tensor:
    checks.is_tensor("gate", gate)
    checks.is_tensor("up", up)
    return activate(gate, up, kind)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, rounded once. The two have one shape, and may be the halves of one projection."""
    return _gate(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, rounded once. The two have one shape, and may be the halves of one projection."""
    return _gate(gate, up, _gelu_kind(approximate))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution's share below it, or with `approximate="tanh"` GPT-2's estimate of that."""
    checks.is_tensor("input", input)
    return activate(input, None, _gelu_kind(approximate))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`. With `inplace`, the result is copied into the input."""
    checks.is_tensor("input", input)
    if not inplace:
        return activate(input, None, "silu")
    return input.copy_(activate(input.clone() if input.requires_grad else input, None, "silu"))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`. With `inplace`, the result is copied into the input."""
    checks.is_tensor("input", input)
    result = activate(input, None, "relu")
    return input.copy_(result) if inplace else result
