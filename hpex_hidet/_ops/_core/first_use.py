"""The check that a CUDA program gets when it is first needed on a kind of GPU and driver."""

import threading
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import hopper_trial
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops._core.trial import Checkable, Trial, trial_of
from hpex_hidet._runtime import admission, compiler, events, nvrtc, settings
from hpex_hidet._runtime.device import CudaDevice, DriverError, Runner
from hpex_hidet._runtime.events import Build
from hpex_hidet._runtime.isolation import on_a_new_thread, one_line, says_out_of_memory
from hpex_hidet._runtime.program import CompileError

# The tests hold a kernel to the rule of accuracy, which a right one can miss now and then by the order of its sums.
# This check looks for a wrong one, and a false alarm would slow a machine for good.
_MARGIN, _SLACK = 2, 2e-5

_lock = threading.Lock()


class _Failed(Exception):
    """The complaint, as the end of a sentence about the kernel, and the programs that it concerns."""

    def __init__(self, complaint: str, builds: list[Build], lasts: bool = True) -> None:
        self.complaint, self.builds, self.lasts = complaint, builds, lasts


def _is_out_of_memory(error: Exception) -> bool:
    return says_out_of_memory(repr(error))


def _schedule_beside(device: CudaDevice, kernel: Any, problem: Any) -> Any:
    """For a further kernel of the same op: the first schedule that has not failed."""
    builds = [Build(kernel, problem, schedule, device.target) for schedule in kernel.space(problem, device.target)]
    portable = [build for build in builds if not build.is_hoppers]
    verdicts = (admission.verdict_on(build, device) for build in portable)
    usable = (build for build, verdict in zip(portable, verdicts, strict=True) if not verdict or verdict.passed)
    return next(usable, portable[0]).schedule


def _loaded(build: Build, device: Any) -> Runner:
    try:
        return device.load(compiler.compiled(build))
    except CompileError as error:  # anything but NVRTC's word on the source may be a fault of the installation
        raise _Failed(f"does not compile ({one_line(error)})", [build], isinstance(error, nvrtc.Rejected)) from None
    except DriverError as error:
        device.synchronize()  # raises if something else has ended the context
        raise _Failed(f"does not load ({error})", [build], not _is_out_of_memory(error)) from None


def _trial(build: Build, device: CudaDevice, op: Checkable, call: Named) -> Trial:
    try:
        return trial_of(build, op, call, [device.narrowed(), device], partial(_schedule_beside, device))
    except Exception as error:  # the fault is not the user's, whose call must go on
        raise _Failed(f"cannot be checked ({one_line(error)})", [build], lasts=False) from None


def _results(trial: Trial, launches: list[Runner], place: torch.device) -> list[Tensor]:
    if trial.builds[0].is_hoppers:
        try:
            return hopper_trial.results_in_a_child(trial, place)
        except hopper_trial.NoChild:
            if settings.chosen_arch() != "sm_90a":  # with which a user takes the risk of a hang
                raise
    try:
        return trial.results(launches, place)
    except Exception as error:
        if _is_out_of_memory(error):
            raise
        raise _Failed(f"fails to run ({one_line(error)})", trial.builds) from None


def _check(build: Build, device: CudaDevice, op: Checkable, call: Named, place: torch.device) -> None:
    _loaded(build, device)  # first, as making up the call may need what the compiler found
    started, trial = time.perf_counter(), _trial(build, device, op, call)
    results = _results(trial, [_loaded(each, trial.device) for each in trial.builds], place)
    try:
        complaint = trial.complaint(results, _SLACK, _MARGIN)
    except Exception as error:
        raise _Failed(f"cannot be checked ({one_line(error)})", [build], lasts=False) from None
    if complaint:
        raise _Failed(f"disagrees with its reference ({complaint})", trial.builds)
    for each in _unjudged(trial.builds, device):
        admission.judge(each, device, "")
    events.publish(events.Checked(build, time.perf_counter() - started))


def _unjudged(builds: list[Build], device: CudaDevice) -> list[Build]:
    return [build for build in builds if not admission.verdict_on(build, device)]


def _require_context(build: Build, device: CudaDevice, complaint: str) -> None:
    try:
        device.synchronize()
    except DriverError as error:
        raise admission.ContextLost(
            f"In its check at first use, hpex_hidet's kernel {build.kernel.name} {complaint}, and CUDA cannot go on in "
            "this process. Run your program again: it will not use that kernel."
        ) from error


def _judge(build: Build, device: CudaDevice, op: Checkable, call: Named, place: torch.device, stream: Any) -> None:
    with device.aside(place):
        # A fault in the caller's work, even in what is still queued, is not this program's.
        if stream:
            stream.synchronize()
        device.synchronize()
        while _unjudged([build], device):  # again, if what failed was a further kernel
            try:
                _check(build, device, op, call, place)
            except _Failed as failure:
                # Where several new programs ran, there is no telling which is at fault.
                for each in _unjudged(failure.builds, device) or [build]:
                    admission.judge(each, device, failure.complaint, lasts=failure.lasts)
                _require_context(build, device, failure.complaint)
            except hopper_trial.Broke as failure:
                admission.give_up_on_hopper(build, device, str(failure))
            except hopper_trial.NoChild as failure:
                admission.give_up_on_hopper(build, device, str(failure), lasts=False)


def examine(op: Checkable, call: Named, place: torch.device, build: Build, device: CudaDevice) -> None:
    """Leaves a verdict on the program, which the call needs.

    It works on a new thread, which has none of the caller's modes: no autocast, autograd, tape or stream.
    """
    can_wait = place.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    stream = torch.cuda.current_stream(place) if can_wait else None
    with _lock:
        on_a_new_thread(partial(_judge, build, device, op, call, place, stream))
