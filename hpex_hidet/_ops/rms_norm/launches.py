"""The checks and the two launches that all forms of the norms share."""

import torch
from torch import Tensor

from _hpex_kernels.kernel import Dtype, ceil_div
from _hpex_kernels.rms_norm.schedule import BACKWARD, FORWARD, Problem
from _hpex_kernels.row_schedule import CudaRows
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.family import Maker, Named
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.occupancy import resident_blocks
from hpex_hidet._runtime.plans import plan


def check_beside(name: str, tensor: Tensor | None, input: Tensor, shape: tuple[int, ...]) -> None:
    if tensor is not None:
        checks.has_dtype(name, tensor)
        checks.has_shape(name, tensor, shape)
        checks.is_beside(name, tensor, input)


def gradient_for(parameter: Tensor | None, input: Tensor) -> Tensor:
    """An op cannot give None, so an absent parameter's is empty."""
    return input.new_empty(0) if parameter is None else parameter.new_empty(parameter.shape)


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _as_rows(tensor: Tensor | None, rows: int, width: int) -> tuple[Tensor | None, tuple[int, ...]]:
    return (None, layout.NO_ROWS) if tensor is None else layout.as_rows(tensor, rows, width)


def _problem(device: Device, x: Tensor, output: Tensor, tensors: Named, centered: bool, offset: float) -> Problem:
    def dtype_of(name: str) -> Dtype | None:
        return None if tensors[name] is None else DTYPE_NAMES[tensors[name].dtype]

    aligned = layout.aligned(device, x, output, tensors["weight"], tensors["bias"], tensors["residual"])
    dtypes = DTYPE_NAMES[x.dtype], dtype_of("weight"), DTYPE_NAMES[output.dtype]
    has_statistics, extras = tensors["statistics"] is not None, (dtype_of("bias"), dtype_of("residual"), offset)
    return Problem(*dtypes, x.shape[-1], aligned, has_statistics, centered, *extras)


def forward(
    device: Device,
    y: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    statistics: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    summed: Tensor | None = None,
    centered: bool = False,
    offset: float = 0.0,
) -> Repeat | None:
    """Fills `y`, and `statistics` and `summed` if they are given."""
    if not y.numel():
        return None
    rows, width = y.numel() // y.shape[-1], y.shape[-1]
    (x, x_rows), (residual, residual_rows) = layout.as_rows(input, rows, width), _as_rows(residual, rows, width)
    tensors = dict(weight=_dense(weight), bias=_dense(bias), residual=residual, statistics=statistics)
    chosen = plan(FORWARD, _problem(device, x, y, tensors, centered, offset), device, (rows,))
    sizes = dict(rows=rows, workers=layout.cpu_workers(device, y), x_rows=x_rows, residual_rows=residual_rows)
    return Repeat(chosen.launch(x=x, y=y, summed=summed, **tensors, **sizes, eps=eps))


def backward(
    device: Device,
    dx: Tensor,
    dweight: Tensor,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    statistics: Tensor | None = None,
    dbias: Tensor | None = None,
    residual: Tensor | None = None,
    centered: bool = False,
    offset: float = 0.0,
) -> None:
    """Fills `dx` and `dweight`, and `dbias` if it is given. The `residual` is added to `dx`."""
    if not dx.numel():
        dweight.zero_()
        if dbias is not None:
            dbias.zero_()
        return
    rows, width = dx.numel() // dx.shape[-1], dx.shape[-1]
    (grad, grad_rows), (x, x_rows) = layout.as_rows(grad, rows, width), layout.as_rows(input, rows, width)
    residual, residual_rows = _as_rows(residual, rows, width)
    tensors = dict(weight=_dense(weight), bias=dbias, residual=residual, statistics=statistics)
    chosen = plan(BACKWARD, problem := _problem(device, x, grad, tensors, centered, offset), device, (rows,))
    if isinstance(chosen.schedule, CudaRows):  # a block that had to wait for room would run its whole share alone
        workers = min(chosen.schedule.resident, resident_blocks(chosen.build)) * device.processors()
    else:
        workers = layout.cpu_workers(device, dx)
    workers = min(workers, ceil_div(rows, chosen.schedule.rows))
    levels = 2 if device.target.is_cpu else 1  # a thread has so many rows that it sums them in segments
    span = problem.parameters * width
    partials = x.new_empty((levels, workers, span), dtype=torch.float32) if span else None
    tensors |= dict(grad=grad, x=x, dx=dx, dweight=dweight, dbias=dbias, partials=partials)
    layouts = dict(grad_rows=grad_rows, x_rows=x_rows, residual_rows=residual_rows)
    chosen.launch(**tensors, **layouts, rows=rows, workers=workers, eps=eps)


def small_call(call: Named, make: Maker) -> Named:
    *leading, width = call["input"].shape
    rows = make.rows(leading, width)
    shapes = dict.fromkeys(("input", "grad", "residual", "sum_grad"), (*rows, width))
    shapes |= dict.fromkeys(("weight", "bias"), (width,))
    small: Named = {name: make.tensor(call[name], shape) for name, shape in shapes.items() if name in call}
    if "inverse_rms" in call:
        return small | {"inverse_rms": make.tensor(call["inverse_rms"], (*rows, 1), make.between(0.5, 1.5))}
    return small | {"eps": 0.01}
