"""The runtime's way in: find a tensor's device, choose a schedule, and launch."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, cast

import torch

from _hpex_kernels.kernel import Kernel, Problem, Schedule
from hpex_hidet._runtime import admission, compiler, cpu, events, ledger, recording, settings, tuned
from hpex_hidet._runtime.device import CudaDevice, Device, Memory, Runner
from hpex_hidet._runtime.emulator.launcher import Emulator
from hpex_hidet._runtime.program import Binding, Program
from hpex_hidet._runtime.recording import Site

Chooser = Callable[[Kernel[Any, Any], Sequence[Any]], Any]
"""Picks one schedule from a kernel's space, or gives `DEFAULT`."""
DEFAULT = object()
"""Stands for the first schedule that passes its check, whatever has been tuned."""
Loader = Callable[[events.Build, Device], Runner]

_MOST_SHORTCUTS = 4096
_is_deterministic = torch._C._get_deterministic_algorithms

# Overrides are for the whole process, because autograd runs a CUDA backward on threads of its own.
_forced_host: Device | None = None
_forced_chooser: Chooser | None = None
_forced_loader: Loader | None = None
_devices: dict[torch.device, Device | str] = {}
_plans: dict[tuple[Any, Any, Device], "Plan[Any]"] = {}
_tuned_plans: dict[Hashable, "Plan[Any]"] = {}
"""For problems with stored results, whose plans depend on more."""
_unserved: dict[Hashable, str] = {}
"""For problems whose every schedule has failed, the reason."""
shortcuts: dict[Hashable, Any] = {}
"""Whatever holds a plan, put here by `keep`. It is emptied whenever a plan would be chosen differently."""
era = 0
"""How often `shortcuts` has been emptied. Whatever holds a plan elsewhere is good for one era."""


def run_nothing(tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
    pass


def load_nothing(build: events.Build, device: Device) -> Runner:
    """A loader under which a call is checked and planned, but nothing is compiled or run."""
    return run_nothing


class Launch(NamedTuple):
    """One that has been made, with its arguments in the program's order."""

    plan: "Plan[Any]"
    tensors: Sequence[Memory]
    scalars: Sequence[float]


class Plan(Generic[Schedule]):
    """A program that is loaded on one device."""

    def __init__(self, build: events.Build, device: Device, loader: Loader) -> None:
        self.build, self.device = build, device
        self.schedule: Schedule = build.schedule
        self._run = loader(build, device)

    @functools.cached_property
    def binding(self) -> Binding:
        return Binding.of(Program("", [], [])) if self._run is run_nothing else _binding_of(self.build)

    @property
    def entry(self) -> cpu.Entry | None:
        """If native code can launch it."""
        return owner if isinstance(owner := getattr(self._run, "__self__", None), cpu.Entry) else None

    def launch(self, **named: Any) -> Launch:
        """Takes the kernel's parameters by name, and a sequence for each group. Those of other targets may come too."""
        binding = self.binding
        self.start(tensors := binding.tensors(named), scalars := binding.scalars(named))
        return Launch(self, tensors, scalars)

    def with_scalars(self, **named: Any) -> Callable[[Mapping[str, Memory]], None]:
        """For a launch that an op's own shortcut makes at every call, and so binds only its tensors again."""
        pick, scalars = self.binding.tensors, self.binding.scalars(named)
        return lambda tensors: self.start(pick(tensors), scalars)

    def start(self, tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
        if events.listeners:
            events.publish(events.Launched(self.build))
        self._run(tensors, scalars)


_bindings: dict[events.Build, Binding] = {}


def _binding_of(build: events.Build) -> Binding:
    return _bindings.get(build) or _bindings.setdefault(build, Binding.of(compiler.compiled(build)))


class QuietPlan(Plan[Any]):
    """Its launches are none of the user's, so no listener hears of them."""

    def start(self, tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
        self._run(tensors, scalars)


class Pinned:
    """Stands in for a device during a trial. `programs(kernel, problem)` gives each schedule and its launch."""

    def __init__(self, device: Device, programs: Callable[[Kernel[Any, Any], Any], tuple[Any, Runner]]) -> None:
        self._device, self._programs = device, programs
        self.target, self.name, self.processors, self.load = device.target, device.name, device.processors, device.load

    def plan(self, kernel: Kernel[Any, Any], problem: Any) -> Plan[Any]:
        schedule, launch = self._programs(kernel, problem)
        return QuietPlan(events.Build(kernel, problem, schedule, self.target), self._device, lambda *_: launch)


@functools.cache
def load(build: events.Build, device: Device) -> Runner:
    launch = device.load(program := compiler.compiled(build))
    _bindings[build] = Binding.of(program)
    ledger.count_load(build.recipe)
    return launch


def _is_checked(site: Site) -> bool:
    """Whether a program must pass its check first. Whoever forces a device or a loader wants to see it as it is."""
    is_ours = not isinstance(site.kernel, compiler.UserKernel)
    return is_ours and not (site.device.target.is_cpu or site.device is _forced_host or _forced_loader)


def choose(
    kernel: Kernel[Problem, Schedule], problem: Problem, device: Device, sizes: tuple[int, ...] = ()
) -> Schedule:
    """An override, else a stored result, else the default. On a GPU, one that has failed gives way to the next."""
    site, space = Site(kernel, problem, device, sizes), kernel.space(problem, device.target)
    if _forced_chooser and (forced := _forced_chooser(kernel, space)) is not DEFAULT:
        return forced
    # Schedules sum in different orders, so with stored results the bits would depend on what was tuned.
    wanted = space[0] if _forced_chooser or _is_deterministic() else tuned.schedule_for(site, space)
    if not _is_checked(site):
        return wanted
    try:
        return admission.admit(events.Build(kernel, problem, wanted, device.target), space, cast(CudaDevice, device))
    except admission.Unserved as reason:
        _unserved[kernel, problem, device] = str(reason)
        raise


def is_schedule_forced() -> bool:
    return _forced_chooser is not None


def is_observed() -> bool:
    """Whether a tool is forcing or recording what the kernels do."""
    return bool(_forced_host or _forced_chooser or _forced_loader or recording.listeners)


def loader() -> Loader:
    return _forced_loader or load


def _new_plan(site: Site) -> Plan[Any]:
    build = events.Build(site.kernel, site.problem, choose(*site), site.device.target)
    return Plan(build, site.device, loader())


def plan(
    kernel: Kernel[Problem, Schedule], problem: Problem, device: Device, sizes: tuple[int, ...] = ()
) -> Plan[Schedule]:
    """`sizes` are those that are known only at run time. Rounded up to powers of two, they pick a stored result.

    Raises `admission.Unserved` if no schedule passes its check.
    """
    key = kernel, problem, device
    if found := _plans.get(key):
        return found
    if isinstance(device, Pinned):
        return device.plan(kernel, problem)
    if key in _unserved:
        raise admission.Unserved(_unserved[key])
    if recording.listeners:
        recording.publish(site := Site(*key, sizes))
        return _new_plan(site)
    tuned_key = key, tuned.bucket(sizes), device.processors(), _is_deterministic()
    if found := _tuned_plans.get(tuned_key):
        return found
    found = _new_plan(Site(*key, sizes))
    if tuned.has_results(*key):
        _tuned_plans[tuned_key] = found
    else:
        _plans[key] = found
    return found


def keep(key: Hashable, shortcut: object) -> None:
    """The key must cover what a schedule is chosen from: the sizes, torch's threads and deterministic mode."""
    if len(shortcuts) >= _MOST_SHORTCUTS:
        _end_era()
    shortcuts[key] = shortcut


def _end_era() -> None:
    global era
    shortcuts.clear()
    era += 1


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
        return device.obstacle or device
    return f"there are no kernels for the device {place}"


host_cpu, emulator = functools.cache(cpu.Cpu), functools.cache(Emulator)


def device_for(place: torch.device) -> Device | str:
    """The device that runs kernels on tensors in `place`, or the reason why there is none."""
    if (found := _devices.get(place)) is None:
        found = _devices[place] = _open(place)
    return found


def forget() -> None:
    """Each call will choose its device and schedule afresh, from the results that are stored by then."""
    tuned.forget()
    for memo in (_devices, _plans, _tuned_plans, _unserved):
        memo.clear()
    _end_era()


def _force(host: Device | None, chooser: Chooser | None, loader: Loader | None) -> None:
    global _forced_host, _forced_chooser, _forced_loader
    _forced_host, _forced_chooser, _forced_loader = host, chooser, loader
    forget()


@contextmanager
def override(
    *, host: Device | None = None, chooser: Chooser | None = None, loader: Loader | None = None
) -> Iterator[None]:
    """Runs CPU tensors on `host`, picks schedules with `chooser`, or has `loader` stand in for `load`."""
    previous = _forced_host, _forced_chooser, _forced_loader
    _force(host or _forced_host, chooser or _forced_chooser, loader or _forced_loader)
    try:
        yield
    finally:
        _force(*previous)


@contextmanager
def record(listener: recording.Listener) -> Iterator[None]:
    recording.listeners.append(listener)
    forget()
    try:
        yield
    finally:
        recording.listeners.remove(listener)
