"""Multiplies a gradient that was worked out in the forward pass by the one that then came in."""

from torch import Tensor

from _hpex_kernels.cross_entropy.schedule import RESCALE, Scaling
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.cross_entropy import reference, validation
from hpex_hidet._ops.cross_entropy.arguments import Rescaling
from hpex_hidet._ops.cross_entropy.small_calls import CROSS_ENTROPY
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def _check(call: Rescaling) -> None:
    out, sums, grad, divisor = call
    checks.has_dtype("out", out)
    sums = out if sums is None else sums
    for name, tensor, shape in ("sums", sums, out.shape), ("grad", grad, ()), ("divisor", divisor, ()):
        validation.check_numbers(name, tensor, shape, out, out.dtype)
    if not (out.is_contiguous() and sums.is_contiguous()):
        raise ValueError(f"out and sums must be contiguous, got strides {out.stride()} and {sums.stride()}")


def _run(device: Device, nothing: None, call: Rescaling) -> Repeat | None:
    if not (size := call.out.numel()):
        return None
    flat = (tensor.view(-1) for tensor in (call.out, call.sums) if tensor is not None)
    problem = Scaling(checks.DTYPE_NAMES[call.out.dtype], call.sums is None, layout.aligned(device, *flat))
    return Repeat(plan(RESCALE, problem, device, (size,)).launch(**vars(call), size=size))


_rescale = Op("rescale", Rescaling, _check, _run, reference.rescale, CROSS_ENTROPY)


def rescaled(sums: Tensor, grad: Tensor, divisor: Tensor, like: Tensor, may_overwrite: bool) -> Tensor:
    """`sums * (grad / divisor)`, rounded once to the dtype of `like`."""
    sums = sums.contiguous()
    if may_overwrite and sums.dtype is like.dtype:
        _rescale(sums, None, grad, divisor)
        return sums
    _rescale(out := sums.new_empty(sums.shape, dtype=like.dtype), sums, grad, divisor)
    return out
