"""The product's small calls, with ragged tiles and several steps of depth."""

import math

import torch

from _hpex_kernels.gemm.problem import FEW_ROWS, SHORT_SUM_ERROR
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.fp8_gemm import operands


def _small_call(call: Named, make: Maker) -> Named:
    a, b = call["a"], call["b"]
    batch, (rows, depth), columns = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    if operands.repays_transposing(make.device, torch.empty(rows, columns, dtype=call["dtype"], device="meta")):
        a, b = a.new_empty(a.shape, device="meta"), b.new_empty(b.mT.shape, device="meta").mT  # as the op's copies are
    batch = [make.size(size, min(size, 2)) for size in batch]
    rows = rows if rows <= FEW_ROWS else make.width(rows, 272)
    depth, columns = make.width(depth, 656), make.width(columns, 272)

    def operand(model: torch.Tensor, *matrix: int) -> torch.Tensor:
        own_batch = [new if old > 1 else 1 for old, new in zip(model.shape[-3::-1], batch[::-1], strict=False)]
        return make.tensor(model, (*own_batch[::-1], *matrix))

    shape, terms = (*batch, rows, columns), ("a_scale", "b_scale", "bias", "addend")
    small = {name: make.broadcast(call[name], shape, make.between(0.5, 2)) for name in terms}
    return small | {"a": operand(a, rows, depth), "b": operand(b, depth, columns), "scale": 0.125}


FP8_GEMM = Family(
    "fp8_gemm",
    _small_call,
    slack=lambda call, device: 0.0 if device.target.is_cpu else SHORT_SUM_ERROR,
    label=lambda call: f"x {list(call['b'].shape)}",
    flops=lambda call: 2 * math.prod(call["a"].shape) * call["b"].shape[-1],
)
