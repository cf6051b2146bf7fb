"""The runtime's way in: find a tensor's device, choose a schedule, and launch."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic

import torch

from _hpex_kernels.kernel import Kernel, Problem, Schedule
from hpex_hidet._runtime import compiler, cpu, events, ledger, settings
from hpex_hidet._runtime.device import Device, Memory
from hpex_hidet._runtime.emulator.launcher import Emulator

Chooser = Callable[[Kernel[Any, Any], Sequence[Any]], Any]
"""Picks one schedule from a kernel's space."""

# Overrides are for the whole process, because autograd runs a CUDA backward on threads of its own.
_forced_host: Device | None = None
_forced_chooser: Chooser | None = None
_devices: dict[torch.device, Device | str] = {}
_plans: dict[tuple[Any, Any, Device], "Plan[Any]"] = {}
shortcuts: dict[Hashable, Callable[..., Any]] = {}
"""For the ops to keep whatever holds a plan. It is emptied whenever a plan would be chosen differently."""


class Plan(Generic[Schedule]):
    """A program that is loaded on one device."""

    def __init__(self, build: events.Build, device: Device) -> None:
        self.build = build
        self.schedule: Schedule = build.schedule
        self._run = device.load(compiler.compiled(build))
        ledger.count_load(build.recipe)

    def launch(self, tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
        if events.listeners:
            events.publish(events.Launched(self.build))
        self._run(tensors, scalars)


_loaded_plan: Callable[..., Plan[Any]] = functools.cache(Plan)


def choose(kernel: Kernel[Problem, Schedule], problem: Problem, device: Device) -> Schedule:
    space = kernel.space(problem, device.target)
    return _forced_chooser(kernel, space) if _forced_chooser else space[0]


def plan(kernel: Kernel[Problem, Schedule], problem: Problem, device: Device) -> Plan[Schedule]:
    key = kernel, problem, device
    if (found := _plans.get(key)) is None:
        build = events.Build(kernel, problem, choose(kernel, problem, device), device.target)
        found = _plans[key] = _loaded_plan(build, device)
    return found


def _open(place: torch.device) -> Device | str:
    if place.type == "cpu":
        if _forced_host:
            return _forced_host
        if arch := settings.emulated_arch():
            return emulator(arch)
        return host_cpu(arch) if (arch := cpu.host_arch()) else "this CPU is not an x86-64 with AVX2"
    if place.type == "cuda" and not torch.version.hip:
        from hpex_hidet._runtime.cuda import gpu

        device = gpu(torch.cuda.current_device() if place.index is None else place.index)
        return device if device.capability >= (8, 0) else f"the GPU is {device.target.arch}, older than sm_80"
    return f"there are no kernels for the device {place}"


host_cpu, emulator = functools.cache(cpu.Cpu), functools.cache(Emulator)


def device_for(place: torch.device) -> Device | str:
    """The device that runs kernels on tensors in `place`, or the reason why there is none."""
    if (found := _devices.get(place)) is None:
        found = _devices[place] = _open(place)
    return found


def _force(host: Device | None, chooser: Chooser | None) -> None:
    global _forced_host, _forced_chooser
    _forced_host, _forced_chooser = host, chooser
    _devices.clear()
    _plans.clear()
    shortcuts.clear()


@contextmanager
def override(*, host: Device | None = None, chooser: Chooser | None = None) -> Iterator[None]:
    """Runs CPU tensors on `host`, or picks schedules with `chooser`."""
    previous = _forced_host, _forced_chooser
    _force(host or _forced_host, chooser or _forced_chooser)
    try:
        yield
    finally:
        _force(*previous)
