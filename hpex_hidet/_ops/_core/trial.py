"""Runs one program on a small call of its op, and compares the results with the reference's.

The call is made up, so that the outcome depends on the program alone and not on a user's values. The reference runs on
the host, so that it shares nothing with what it checks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from _hpex_kernels.kernel import Kernel
from hpex_hidet._ops._core.comparison import compare
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.device import Device, Runner
from hpex_hidet._runtime.events import Build

Chooser = Callable[[Kernel[Any, Any], Any], Any]
"""From a kernel and a problem to a schedule."""

_EFFORTS = 0, 1, 2, *(4**power for power in range(1, 12))
_UNWRITTEN = 113  # integers have no NaN
_ALLOCATORS = torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided


class Checkable(Protocol):
    """An op. Its results are its outputs, and then the arguments that it changes."""

    family: Family

    def results_on(self, device: Device, call: Named) -> list[Tensor]: ...

    def results_by_reference(self, call: Named) -> list[Tensor]: ...


class Poisoned(TorchFunctionMode):
    """Fills new tensors, so that an element which nothing wrote cannot pass for what an earlier call left there."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return poison(result) if function in _ALLOCATORS else result


def poison(tensor: Tensor) -> Tensor:
    """With infinity where there is one, since attention works out again a row in which it finds a NaN."""
    if not tensor.is_floating_point():
        return tensor.fill_(_UNWRITTEN)
    return tensor.fill_(math.nan if tensor.itemsize == 1 else math.inf)


def copied_to(place: torch.device, call: Named) -> Named:
    """With the same strides and alignment."""

    def copy(tensor: Tensor) -> Tensor:
        memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(place, copy=True)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(Tensor, copy, call)


def _in_float64(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) else value


def _site(build: Build) -> tuple[str, Any]:
    """By name, since a kernel that has been sent to another process is a copy."""
    return build.kernel.name, build.problem


class Trial(NamedTuple):
    op: Checkable
    call: Named
    device: Device
    builds: list[Build]
    """The program on trial, and then any others that the call needs."""

    def results(self, launches: Sequence[Runner], place: torch.device) -> list[Tensor]:
        """On the host. There is a launch for each of the builds."""
        programs = {_site(build): (build.schedule, launch) for build, launch in zip(self.builds, launches, strict=True)}
        pinned = plans.Pinned(self.device, lambda kernel, problem: programs[kernel.name, problem])
        call = copied_to(place, self.call)
        with Poisoned():
            results = self.op.results_on(pinned, call)
        return [result.cpu() for result in results]

    def _by_reference(self, call: Named) -> list[Tensor]:
        return self.op.results_by_reference(copied_to(torch.device("cpu"), call))

    def complaint(self, results: list[Tensor], slack: float = 0.0, margin: float = 1.0) -> str:
        """The first result that breaks the rule of accuracy, if any does."""
        family, call = self.op.family, self.call
        plain = [one.to(result.dtype) for one, result in zip(self._by_reference(call), results, strict=True)]
        exact = self._by_reference(tree_map(_in_float64, call))
        forms = [family.comparable(call, *form) for form in ((results, self.device), (plain, None), (exact, None))]
        slack += family.slack(call, self.device)
        for number, (ours, plain_one, exact_one) in enumerate(zip(*forms, strict=True)):
            if not (comparison := compare(f"result {number}", ours, plain_one, exact_one, slack, margin)).passed:
                return str(comparison)
        return ""


def _builds_of(op: Checkable, call: Named, device: Device, choose: Chooser) -> list[Build]:
    """The programs that the call would run. Only the CPU's are run, as its ops read what their first kernel wrote."""
    builds: list[Build] = []

    def note(kernel: Kernel[Any, Any], problem: Any) -> tuple[Any, Runner]:
        builds.append(build := Build(kernel, problem, choose(kernel, problem), device.target))
        return build.schedule, plans.load(build, device) if device.target.is_cpu else plans.run_nothing

    op.results_on(plans.Pinned(device, note), copied_to(torch.device("cpu"), call))
    return builds


def trial_of(build: Build, op: Checkable, call: Named, devices: Sequence[Device], beside: Chooser) -> Trial:
    """The smallest version of the call that runs the program, on the first of the devices where it does.

    `beside` gives the schedule of any further kernel that the op launches.
    """

    def choose(kernel: Kernel[Any, Any], problem: Any) -> Any:
        return build.schedule if (kernel.name, problem) == _site(build) else beside(kernel, problem)

    for effort in _EFFORTS:
        small = call | op.family.small_call(call, Maker(devices[0], effort))
        for device in devices:
            if build in (builds := _builds_of(op, small, device, choose)):
                return Trial(op, small, device, [*dict.fromkeys([build, *builds])])
    raise LookupError(f"no small call runs {build.kernel.name} for {build.problem}")
