"""`gelu(x @ weight.T + bias)` in one kernel, from tiles: tensor cores on a GPU, and register kernels on the CPU."""

import math

import torch

from hpex_hidet import functional, script, tuning
from hpex_hidet.script import ceil_div, parallel


def gelu(x):
    """torch's `approximate="tanh"`. A function of numbers works on tiles too."""
    return x / (1 + math.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@script.kernel(
    space={"rows": [256, 512, 64], "columns": [256, 128], "depth": [256, 128]},
    cuda_space={"rows": [128, 64], "columns": [64, 128], "depth": [32, 64]},
)
def fused_linear(x, weight, bias, y, *, rows, columns, depth):
    (m, k), n = x.shape, len(weight)
    assert weight.shape == (n, k) and bias.shape == (n,) and y.shape == (m, n)
    for i, j in parallel(ceil_div(m, rows), ceil_div(n, columns)):
        top, left = i * rows, j * columns
        total = script.zeros(rows, columns)
        for p in range(0, k, depth):
            total += x[top : top + rows, p : p + depth] @ weight[left : left + columns, p : p + depth].T
        y[top : top + rows, left : left + columns] = gelu(total + bias[None, left : left + columns])


def reference(x, weight, bias):
    return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias), approximate="tanh")


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight, y = (torch.randn(1024, 1024, device=device) for _ in range(3))
    bias = torch.randn(1024, device=device)
    print(fused_linear.check(reference, x, weight, bias, y))
    print(fused_linear.tune(x, weight, bias, y))
    contenders = {"linear alone": functional.linear, "tiles": lambda *inputs: fused_linear(*inputs, y)}
    print(tuning.benchmark(contenders, (x, weight, bias), check=False))
