"""The products' small calls, with ragged tiles and several steps of depth."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from _hpex_kernels.gemm.problem import FEW_ROWS
from hpex_hidet._ops._core.family import Family, Maker, Named


def _sizes(call: Named) -> tuple[int, int, int]:
    """The rows, the depth and the columns."""
    *leading, depth = call["input" if "input" in call else "a"].shape
    return math.prod(leading), depth, call["weight"].shape[0] if "weight" in call else call["b"].shape[1]


def _small_call(call: Named, make: Maker) -> Named:
    rows, depth, columns = _sizes(call)
    rows = rows if rows <= FEW_ROWS else make.width(rows, 144)
    depth, columns = (
        size if size == 1 else make.width(size, typical) for size, typical in ((depth, 656), (columns, 144))
    )
    shapes = dict(a=(rows, depth), b=(depth, columns), bias=(columns,), out=(rows, columns))
    shapes |= dict(input=(rows, depth), weight=(columns, depth))
    models = {name: call[name] for name in shapes if name in call}
    for name in models.keys() & {"a", "input"}:  # as the launch sees it
        models[name] = _as_matrix(models[name])
    return {name: make.tensor(model, shapes[name]) for name, model in models.items()}


def _as_matrix(rows: Tensor) -> Tensor:
    """Without its values."""
    model = torch.empty_strided(rows.shape, rows.stride(), dtype=rows.dtype, device="meta")
    return model.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


def _rival(call: Named) -> Callable[[], object]:
    """In the operands' own dtype, where the reference widens them first."""
    if "weight" in call:
        return partial(torch.nn.functional.linear, call["input"], call["weight"], call["bias"])
    if "out" in call and call["out"].dtype is call["a"].dtype:
        return partial(call["out"].addmm_, call["a"], call["b"])
    return partial(torch.matmul, call["a"], call["b"])


LINEAR = Family(
    "linear",
    _small_call,
    rival=_rival,
    label=lambda call: f"x {list(_sizes(call)[1:])}",
    flops=lambda call: 2 * math.prod(_sizes(call)),
)
