"""Running an op in PyTorch, where no kernel serves it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import catalog
from hpex_hidet._runtime import events, plans, settings
from hpex_hidet._runtime.device import Device

ASKED = "HPEX_HIDET_TORCH_OPS names it"
NO_FLOAT64 = "there are no float64 kernels"

_warned: set[str] = set()


@functools.cache
def _families_in(listed: str) -> set[str]:
    families = {op.family.name for op in catalog.every_op().values()}
    names = {*listed.lower().replace(",", " ").split()}
    if unknown := names - families - {"all"}:
        wanted = ", ".join(sorted(families))
        raise ValueError(f"HPEX_HIDET_TORCH_OPS must be all or some of {wanted}, got {min(unknown)!r}")
    return families if "all" in names else names


def device_for(family: str, place: torch.device) -> Device | str:
    """The device that runs the family's kernels on tensors in `place`, or the reason why there is none."""
    is_asked_for = (listed := settings.torch_ops()) and family in _families_in(listed)
    return ASKED if is_asked_for else plans.device_for(place)


def report(fallback: events.FellBack) -> None:
    if settings.strict() and fallback.reason != ASKED:
        raise RuntimeError(f"{fallback.op} would run in plain PyTorch, as {fallback.reason}; HPEX_HIDET_STRICT is set")
    events.publish(fallback)
    # One warning covers all the ops of a device that has no kernels, and all the programs of a kernel that failed.
    cause = fallback.op if fallback.reason == NO_FLOAT64 else fallback.reason.partition(" (")[0]
    if cause not in _warned and fallback.reason != ASKED:
        _warned.add(cause)
        warnings.warn(f"hpex_hidet runs {fallback.op} in plain PyTorch, as {fallback.reason}", stacklevel=1)


def copy_results(outputs: Any, results: Any) -> None:
    if outputs is None:  # the reference has changed its arguments in place
        return
    if isinstance(outputs, Tensor):
        outputs, results = [outputs], [results]
    for output, result in zip(outputs, results, strict=True):
        (output if output.numel() else output.resize_(result.shape)).copy_(result)


def gradients_of(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """By torch's own backward pass, inside an op, where autograd has been turned off."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [input.detach().requires_grad_() for input in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad)
