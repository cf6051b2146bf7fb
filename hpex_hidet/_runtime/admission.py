"""Lets a CUDA program serve a call only once it has passed a check on this kind of GPU and driver.

The op knows how to check a program, so it names an examiner for as long as it plans.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hpex_hidet._runtime import compiler, events, settings, verdicts
from hpex_hidet._runtime.device import CudaDevice
from hpex_hidet._runtime.events import Build
from hpex_hidet._runtime.verdicts import Verdict

UNTRIED = "cannot be tried safely"
"""How the complaint starts if the program itself has not failed."""

_warned: set[str] = set()


class Unserved(Exception):
    """No kernel can take the call. The message says why, as the end of a sentence."""


class ContextLost(RuntimeError):
    """A program's check has ended the CUDA context."""


class ExaminedBy:
    """Inside the block, this thread gives a program that has no verdict to `examine(call, build, device)`."""

    def __init__(self, examine: Callable[[Any, Build, CudaDevice], None], call: Any) -> None:
        self.examine, self.call = examine, call

    def __enter__(self) -> None:  # an op that has no shortcut pays for these at every call, so there is no generator
        self._outer, _current.examiner = _current.examiner, self

    def __exit__(self, *exception: object) -> None:
        _current.examiner = self._outer


class _Current(threading.local):
    examiner: ExaminedBy | None = None


_current = _Current()


def _hopper_key(build: Build) -> str:
    return f"all of {compiler.key_of(replace(build, problem=None, schedule='Hopper'))}"


def verdict_on(build: Build, device: CudaDevice) -> Verdict | None:
    own = verdicts.find(device, compiler.key_of(build))
    return own or (verdicts.find(device, _hopper_key(build)) if build.is_hoppers else None)


def judge(build: Build, device: CudaDevice, complaint: str, *, lasts: bool = True) -> None:
    """Without a complaint, the program has passed."""
    verdict = Verdict("check", build.kernel.name, build.description, not complaint, complaint)
    verdicts.keep(device, compiler.key_of(build), verdict, lasts=lasts)


def give_up_on_hopper(build: Build, device: CudaDevice, complaint: str, *, lasts: bool = True) -> None:
    """For all of the kernel's untried sm_90a programs, as each further trial would cost a process and a time limit."""
    verdict = Verdict("check", build.kernel.name, "the schedules for sm_90a", False, complaint)
    verdicts.keep(device, _hopper_key(build), verdict, lasts=lasts)


def _complaint(build: Build, device: CudaDevice) -> str:
    if not verdict_on(build, device) and (examiner := _current.examiner):
        examiner.examine(examiner.call, build, device)
    if verdict := verdict_on(build, device):
        return "" if verdict.passed else verdict.finding
    # Only a shortcut plans without an examiner. Its program was admitted, or is one that the tuner has checked.
    return UNTRIED if build.is_hoppers else ""


def _report(refused: Build, complaint: str) -> None:
    """For a kernel that has another schedule to offer."""
    name, other = refused.kernel.name, "mma.sync" if refused.is_hoppers else "another schedule"
    if settings.strict() and not complaint.startswith(UNTRIED):
        raise RuntimeError(f"the kernel {name} {complaint}, and would run with {other}; HPEX_HIDET_STRICT is set")
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"hpex_hidet runs the kernel {name} with {other}, as its first choice {complaint}", stacklevel=1)


def admit(wanted: Build, space: Sequence[Any], device: CudaDevice) -> Any:
    """The wanted program's schedule, or else the first of its space that passes. Raises `Unserved` if none does."""
    if not (complaint := _complaint(wanted, device)):
        return wanted.schedule
    events.publish(events.Refused(wanted, complaint))
    for build in (replace(wanted, schedule=schedule) for schedule in space):
        if not build.is_hoppers and not _complaint(build, device):
            _report(wanted, complaint)
            return build.schedule
    raise Unserved(f"the kernel {wanted.kernel.name} {complaint}")
