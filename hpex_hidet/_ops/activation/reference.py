from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hpex_hidet._ops._core.fallback import gradients_of
from hpex_hidet._ops._core.reference import widened

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def forward(input: Tensor, up: Tensor | None, kind: str, halves: bool) -> Tensor:
    gate, up = input.tensor_split(2, -1) if halves else (input, up)
    activated = FUNCTIONS[kind](widened(gate))
    return (activated if up is None else activated * up).to(input.dtype)


def backward(input: Tensor, up: Tensor | None, grad: Tensor, kind: str, halves: bool) -> tuple[Tensor, ...]:
    """The gradients of the input and of `up`, which is empty if there is no such tensor."""
    if up is None:
        return *gradients_of(lambda x: forward(x, None, kind, halves), [input], grad), input.new_empty(0)
    return gradients_of(partial(forward, kind=kind, halves=halves), [input, up], grad)
