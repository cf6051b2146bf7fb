"""The `k` largest values along an axis, and their indices: an operator with two outputs. For small `k`."""

import math

import torch
from torch import Tensor

import hpex_hidet
from hpex_hidet import script


@script.kernel
def topk_kernel(x, values, indices):
    """Each worker keeps its row's results sorted, by insertion. As in torch, NaN is the largest."""
    k = values.shape[-1]
    for row in script.parallel(x.shape[:-1]):
        for j in range(x.shape[-1]):
            new, place = x[row, j], min(j, k)
            while place > 0 and not (new <= values[row, place - 1] or math.isnan(values[row, place - 1])):
                if place < k:
                    values[row, place], indices[row, place] = values[row, place - 1], indices[row, place - 1]
                place -= 1
            if place < k:
                values[row, place], indices[row, place] = new, j


def outputs(x: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
    shape = x.narrow(dim, 0, k).shape  # which also checks `k` and `dim`
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def parameters(x: Tensor, k: int, dim: int, values: Tensor, indices: Tensor) -> list[Tensor]:
    return [tensor.movedim(dim, -1) for tensor in (x, values, indices)]


topk = hpex_hidet.custom_op("examples::topk", topk_kernel, outputs, parameters=parameters, reference=torch.topk)

if __name__ == "__main__":
    print(*topk(torch.randn(2, 1000, device="cuda" if torch.cuda.is_available() else "cpu"), 3), sep="\n")
