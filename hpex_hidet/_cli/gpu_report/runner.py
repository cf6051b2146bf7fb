"""Runs the checklist in three phases, each with a deadline, so that the whole takes under eight minutes."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import torch

from hpex_hidet._bench.isolation import run_tasks
from hpex_hidet._cli.gpu_report import steps
from hpex_hidet._cli.gpu_report.folder import REHEARSAL, Folder
from hpex_hidet._cli.gpu_report.steps import Checklist, Step
from hpex_hidet._runtime import settings

_DEADLINES = (150, 240, 455)  # in seconds from the start, so a phase inherits the time that the last one left
_MOST_PROCESSES = 14
_GPU_BYTES_A_PROCESS = 5 << 30


def _place() -> torch.device:
    """Also sets the variables that every step inherits."""
    os.environ["HPEX_HIDET_STRICT"] = "1"
    # The steps fill the cores already, so none gets a pool of compilers or many threads of its own.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    if torch.cuda.is_available() and not settings.emulated_arch():
        return torch.device("cuda", 0)
    os.environ["HPEX_HIDET_BACKEND"] = "emulator"
    return torch.device("cpu")


def _processes(place: torch.device) -> int:
    room = _MOST_PROCESSES
    if place.type == "cuda":
        room = min(room, torch.cuda.get_device_properties(place).total_memory // _GPU_BYTES_A_PROCESS)
    return max(min(room, len(os.sched_getaffinity(0))), 1)


def run_phase(phase: Sequence[Step], folder: Folder, log: IO[str], processes: int, seconds: float) -> None:
    """What is not done after `seconds` is stopped, and recorded as not run."""
    stop = threading.Event()

    def run_step(step: Step) -> None:
        for outcome in run_tasks(step.tasks, log, stop):
            folder.add(step.section, outcome)
            detail = "" if outcome.is_good else f" ({outcome.detail})"
            sys.stderr.write(f"{outcome.status:8}{step.section}: {outcome.label}{detail}\n")

    timer = threading.Timer(seconds, stop.set)
    timer.start()
    with ThreadPoolExecutor(processes) as pool:
        try:
            list(pool.map(run_step, phase))
        finally:  # on Ctrl-C too
            timer.cancel()
            stop.set()


def write_report(path: Path) -> int:
    """Returns the exit status."""
    started, place = time.monotonic(), _place()
    checklist, processes = Checklist(place), _processes(place)
    folder = Folder(path, checklist.is_rehearsal)
    if checklist.is_rehearsal:
        print(REHEARSAL, file=sys.stderr)

    def left(phase: int) -> float:
        return started + _DEADLINES[phase] - time.monotonic()

    (path / "log.txt").write_text("")
    with (path / "log.txt").open("a") as log:
        run_phase(checklist.first_checks(), folder, log, processes, left(0))
        others = checklist.other_schedules(folder.outcomes[steps.DEFAULTS])
        run_phase([*others, *checklist.compile_ahead()], folder, log, processes, left(1))
        timed = [*checklist.decode_step(), *checklist.benchmarks()]
        run_phase(timed, folder, log, 1, left(2))  # alone on the machine
    print(folder.markdown())
    verdict = "All is well" if folder.all_is_well else "SOME CHECKS DID NOT PASS"
    print(f"{verdict} after {time.monotonic() - started:.0f} s. The report is in {path}")
    return 0 if folder.all_is_well else 1
