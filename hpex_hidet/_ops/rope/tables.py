"""The gradients of the tables: for each of their rows, a float32 sum over the rows of `p` that it turned."""

import math

import torch
from torch import Tensor

from _hpex_kernels.kernel import access_lanes
from _hpex_kernels.rope.schedule import TABLES, Pairing, TablesProblem
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.rope import reference
from hpex_hidet._ops.rope.small_calls import ROPE
from hpex_hidet._ops.rope.validation import check_operands
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


class Tables(Arguments):
    grad: Tensor
    p: Tensor
    cos: Tensor
    """Only its shape counts, which both results have. With `cached`, the second result is empty."""
    position_ids: Tensor | None
    pairing: Pairing


def _allocate(call: Tables) -> tuple[Tensor, Tensor]:
    grad, p, cos, ids, pairing = call
    check_operands(p, cos, cos, ids, pairing)
    checks.has_dtype("grad", grad)
    checks.has_shape("grad", grad, p.shape)
    checks.is_beside("grad", grad, p)
    dtype = torch.float64 if torch.float64 in (grad.dtype, p.dtype) else torch.float32
    return p.new_empty(cos.shape, dtype=dtype), p.new_empty(0 if pairing == "cached" else cos.shape, dtype=dtype)


def _rows_along(axes: list[int], tensor: Tensor) -> tuple[int, ...] | None:
    """The kernel's `Rows`. None if they need more than three axes."""
    folded = layout.fold_axes(tuple(tensor.shape[axis] for axis in axes), tuple(tensor.stride(axis) for axis in axes))
    return (*folded[0][:2], *folded[1]) if folded else None


def _readable(tensor: Tensor, *groups: list[int]) -> Tensor:
    """The tensor, or a copy in which each group of axes folds."""
    tensor = layout.with_dense_rows(tensor)
    if all(_rows_along(axes, tensor) for axes in groups):
        return tensor
    order = [*(axis for axes in groups for axis in axes), tensor.dim() - 1]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _tokens_by_position(ids: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """The tokens in a repeatable order, and where each position's lie in it. One outside the tables is in no run."""
    ordered, order = ids.flatten().long().sort(stable=True)
    return order, torch.searchsorted(ordered, torch.arange(positions + 1, device=ids.device))


def _run(device: Device, results: tuple[Tensor, Tensor], call: Tables) -> Repeat | None:
    (dcos, dsin), (grad, p, cos, ids, pairing) = results, call
    if not (p.numel() and dcos.numel()):
        dcos.zero_()
        dsin.zero_()
        return None
    checks.fits_kernels("p", p)
    checks.fits_kernels("cos", cos)
    tokens = cos.shape[:-1] if ids is None else ids.shape
    sizes = [*[1] * (p.dim() - 1 - len(tokens)), *tokens]
    token_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    use_axes = sorted((axis for axis, size in enumerate(sizes) if size == 1), key=lambda axis: -p.stride(axis))
    grad, x = _readable(grad, token_axes, use_axes), _readable(p, token_axes, use_axes)

    dtypes, rotary = (DTYPE_NAMES[grad.dtype], DTYPE_NAMES[x.dtype]), cos.shape[-1]
    rows, uses = dcos.numel() // rotary, math.prod(p.shape[axis] for axis in use_axes)
    aligned = layout.aligned(device, grad, x) and (device.target.is_cpu or rotary // 2 % access_lanes(*dtypes) == 0)
    order, bounds = (None, None) if ids is None else _tokens_by_position(ids, rows)
    problem = TablesProblem(*dtypes, rotary, pairing, ids is not None, aligned)
    launch = plan(TABLES, problem, device, (rows, uses)).launch(
        **dict(grad=grad, x=x, order=order, bounds=bounds, dcos=dcos, dsin=dsin, rows=rows, uses=uses),
        **dict(grad_tokens=_rows_along(token_axes, grad), grad_uses=_rows_along(use_axes, grad)),
        **dict(x_tokens=_rows_along(token_axes, x), x_uses=_rows_along(use_axes, x)),
        workers=layout.cpu_workers(device, x),
    )
    return Repeat(launch) if ids is None else None


tables_op = Op("rope_tables", Tables, _allocate, _run, reference.tables, ROPE)
