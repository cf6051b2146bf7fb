"""What the ops take. A list holds a matrix for each expert, or one stack of them all.

An empty `up` means that each matrix of `gate` has the up projection's outputs too: after the gate's, or `interleaved`
with them. `gating_bias` and the projections have their columns in the same order.
"""

from collections.abc import Sequence

from torch import Tensor

from _hpex_kernels.moe.problem import Activation
from hpex_hidet._ops._core.arguments import Arguments, Tensors


class Mixture(Arguments):
    x: Tensor
    ids: Tensor
    router_weights: Tensor
    gate: Tensors
    up: Tensors
    down: Tensors
    permuted: bool
    activation: Activation
    first_expert: int = 0
    gating_bias: Tensor | None = None
    down_bias: Tensor | None = None
    interleaved: bool = False
    alpha: float = 0.0
    limit: float = 0.0


class Peaks(Arguments):
    """Every token goes to every expert."""

    x: Tensor
    gate: Tensors
    up: Tensors
    permuted: bool
    activation: Activation


class Backward(Arguments):
    grad: Tensor
    x: Tensor | None
    """Only the gradients of `gate` and `up` need it."""
    ids: Tensor
    router_weights: Tensor
    projections: Tensor
    down_bias: Tensor | None
    gate: Tensors
    up: Tensors
    down: Tensors
    permuted: bool
    activation: Activation
    first_expert: int
    interleaved: bool
    alpha: float
    limit: float
    wanted: Sequence[bool]
    """For x, the router's weights, the two biases, and each tensor of the lists. The op gives those gradients alone."""


NOT_MATRICES = 4
"""The entries of `wanted` that come before the lists'."""
