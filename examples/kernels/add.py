"""A broadcasting add as an operator. One body serves every rank and dtype, on the CPU and on a GPU."""

import torch
from torch import Tensor

import hpex_hidet
from hpex_hidet import script


@script.kernel
def add_kernel(x, y, out):
    assert x.shape == y.shape == out.shape
    for index in script.parallel(out.shape):
        out[index] = x[index] + y[index]


def outputs(x: Tensor, y: Tensor) -> Tensor:
    return x.new_empty(torch.broadcast_shapes(x.shape, y.shape), dtype=torch.promote_types(x.dtype, y.dtype))


add = hpex_hidet.custom_op(
    "examples::add",
    add_kernel,
    outputs,
    parameters=lambda x, y, out: (x.expand_as(out), y.expand_as(out), out),  # views: nothing is copied
    backward=lambda grad: (grad, grad),  # each is summed over the axes that were broadcast
    reference=torch.add,
)

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.ops.examples.add(torch.arange(3, device=device)[:, None], torch.rand(4, device=device)))
