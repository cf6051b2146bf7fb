"""RMSNorm over the last axis, with its backward pass. No kernel has atomics, so the gradients repeat bit for bit."""

import math

import torch
from torch import Tensor

import hpex_hidet
from hpex_hidet import script
from hpex_hidet.script import parallel

SPACE = {"threads": [256, 128, 512]}
MOST_PARTS = 256


def inverse_rms(row, eps):
    return 1 / math.sqrt(sum(row[j] ** 2 for j in parallel(len(row))) / len(row) + eps)


@script.kernel(space=SPACE)
def forward_kernel(x, weight, eps, y, *, threads):
    rows, width = x.shape
    assert y.shape == x.shape and weight.shape == (width,)
    for i in parallel(rows, threads=threads):
        scale = inverse_rms(x[i], eps)
        for j in parallel(width):
            y[i, j] = x[i, j] * scale * weight[j]


@script.kernel(space=SPACE)
def backward_kernel(dy, x, weight, eps, dx, parts, *, threads):
    """Each worker takes a run of rows, and adds their share of the weight's gradient to its own row of `parts`."""
    (rows, width), count = x.shape, len(parts)
    assert dy.shape == x.shape == dx.shape and weight.shape == (width,) and parts.shape[1] == width
    for part in parallel(count, threads=threads):
        for i in range(rows * part // count, rows * (part + 1) // count):
            scale = inverse_rms(x[i], eps)
            along_x = sum(dy[i, j] * weight[j] * x[i, j] for j in parallel(width)) * scale / width
            for j in parallel(width):
                normalised = x[i, j] * scale
                dx[i, j] = (dy[i, j] * weight[j] - normalised * along_x) * scale
                parts[part, j] += dy[i, j] * normalised


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def outputs(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return x.new_empty(x.shape)


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dx, count = outputs(x, weight), min(script.ceil_div(x.shape[:-1].numel(), 8), MOST_PARTS)
    parts = x.new_zeros(count, len(weight), dtype=torch.float32)
    backward_kernel(as_rows(grad), as_rows(x), weight, eps, as_rows(dx), parts)
    return dx, parts.sum(0)


rms_norm = hpex_hidet.custom_op(
    "examples::rms_norm",
    forward_kernel,
    outputs,
    parameters=lambda x, weight, eps, y: (as_rows(x), weight, eps, as_rows(y)),
    backward=backward,
    reference=lambda x, weight, eps: torch.rms_norm(x, x.shape[-1:], weight, eps),
)

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 100, 1000), (1000,)])
    grad = torch.randn_like(x)
    ours = torch.autograd.grad(rms_norm(x, weight), (x, weight), grad)
    theirs = torch.autograd.grad(torch.rms_norm(x, (1000,), weight, 1e-6), (x, weight), grad)
    print(
        "The gradients differ from torch's by", [(a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True)]
    )
