"""Runs a trial in a child process. A wrong barrier in an sm_90a program hangs, and only a process can be ended."""

import io
import signal
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from subprocess import DEVNULL
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.trial import Trial
from hpex_hidet._runtime import compiler
from hpex_hidet._runtime.admission import UNTRIED
from hpex_hidet._runtime.isolation import Finding, Task, Worker, says_out_of_memory
from hpex_hidet._runtime.recording import SPOOL_VARIABLE

_OPENING_SECONDS = 120
_RUNNING_SECONDS = {"cuda": 20, "emulator": 120}
_CHILD_VARIABLES = {"PT_HPU_AUTOLOAD": "0", SPOOL_VARIABLE: ""}

_opened: list[Callable[[], list[Tensor]]] = []
"""In the child, the trial with its programs loaded."""


class Broke(Exception):
    """The program hung or crashed. The message ends a sentence about it."""


class NoChild(Exception):
    """No second process could use the GPU, which says nothing of the program."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{UNTRIED} ({cause})")


def _packed(value: Any) -> bytes:
    """A pipe would put tensors into shared memory, which only a child of `multiprocessing` can open."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _unpacked(packed: bytes) -> Any:
    return torch.load(io.BytesIO(packed), weights_only=False)


def _open(packed: bytes, place: torch.device, deterministic: bool) -> Finding:
    trial: Trial = _unpacked(packed)
    torch._C._set_deterministic_algorithms(deterministic, warn_only=True)
    torch.zeros(1, device=place).cpu()
    _opened.append(partial(trial.results, [trial.device.load(compiler.compiled(one)) for one in trial.builds], place))
    return Finding("passed")


def _run() -> Finding:
    return Finding("passed", data=_packed(_opened[0]()))


def results_in_a_child(trial: Trial, place: torch.device) -> list[Tensor]:
    if getattr(trial.device, "is_exclusive", False):
        raise NoChild("the GPU allows only one process")
    opening = partial(_open, _packed(trial), place, torch.are_deterministic_algorithms_enabled())
    with closing(Worker(DEVNULL, threading.Event(), _CHILD_VARIABLES)) as child:
        try:
            outcome = child.run(Task("opening", opening, _OPENING_SECONDS))
        except OSError as error:
            raise NoChild(f"a second process did not start: {error}") from None
        if not outcome.is_good:
            raise NoChild(f"a second process {outcome.status}: {outcome.detail}")
        outcome = child.run(Task("running", _run, _RUNNING_SECONDS[trial.device.target.kind]))
    if says_out_of_memory(outcome.detail) or outcome.detail == signal.strsignal(signal.SIGKILL):
        raise NoChild("a second process ran out of memory")
    if not outcome.is_good:
        raise Broke(f"{outcome.status} in its trial ({outcome.detail})")
    return _unpacked(outcome.data)
