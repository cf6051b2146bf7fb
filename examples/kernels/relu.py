"""A ReLU with a threshold, and a kernel for its backward pass."""

import torch
from torch import Tensor

import hpex_hidet
from hpex_hidet import script


@script.kernel
def gate(values, x, threshold, out):
    assert values.shape == x.shape == out.shape
    for index in script.parallel(x.shape):
        out[index] = 0.0 if x[index] <= threshold else values[index]


def outputs(x: Tensor, threshold: float = 0.0) -> Tensor:
    return x.new_empty(x.shape)


def backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    gate(grad, x, threshold, dx := outputs(x))
    return dx


relu = hpex_hidet.custom_op(
    "examples::relu",
    gate,
    outputs,
    parameters=lambda x, threshold, out: (x, x, threshold, out),
    backward=backward,
    reference=lambda x, threshold: torch.threshold(x, threshold, 0.0),
)

if __name__ == "__main__":
    x = torch.linspace(-1, 1, 5, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    y = torch.compile(lambda x: relu(x, 0.25), fullgraph=True)(x)
    print(y, *torch.autograd.grad(y.sum(), x))
