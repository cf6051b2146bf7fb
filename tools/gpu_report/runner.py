"""Runs the checklist in phases, each with a deadline, so that the whole keeps to its time."""

import os
import sys
import threading
import time
from collections.abc import Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import torch

from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import settings
from hpex_hidet._runtime.isolation import Worker
from tools.gpu_report import parts
from tools.gpu_report.folder import REHEARSAL, Folder
from tools.gpu_report.steps import Checklist, Step

USUAL_SECONDS = 455
_REHEARSAL_SECONDS = 24 * 3600  # no limit to speak of. Each task still has its own
_MOST_PROCESSES = 14
_GPU_BYTES_A_PROCESS = 5 << 30


@dataclass(frozen=True)
class Request:
    path: Path
    parts: Collection[str] = parts.PARTS
    seconds: float | None = None
    only: str = ""
    resumes: bool = False


def _place() -> torch.device:
    """Also sets the variables that every step inherits."""
    os.environ["HPEX_HIDET_STRICT"] = "1"
    # The steps fill the cores already, so none gets a pool of compilers or many threads of its own.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    if settings.chosen_arch() in (None, "sm_90a"):  # its schedules are forced here and may hang, so they come last
        os.environ["HPEX_HIDET_ARCH"] = "sm_90"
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
    shared: dict[Hashable, Worker] = {}

    def run_tasks(step: Step, worker: Worker) -> None:
        for outcome in map(worker.run, step.tasks):
            # Hundreds may be left at a deadline, and rewriting the files for each would eat the next phase's time.
            folder.add(step.section, outcome, writes=not stop.is_set())
            if outcome.status != "not run":
                detail = "" if outcome.is_good else f" ({outcome.detail})"
                sys.stderr.write(f"{outcome.status:8}{step.section}: {outcome.label}{detail}\n")

    def run_step(step: Step) -> None:
        worker = Worker(log, stop, step.variables)
        if step.is_tidy:
            run_tasks(step, shared.setdefault((threading.get_ident(), *step.variables.items()), worker))
        else:
            with closing(worker):
                run_tasks(step, worker)

    timer = threading.Timer(seconds, stop.set)
    timer.start()
    with ThreadPoolExecutor(processes) as pool:
        try:
            list(pool.map(run_step, phase))
        finally:  # on Ctrl-C too
            timer.cancel()
            stop.set()
            pool.shutdown()
            for worker in shared.values():
                worker.close()
    folder.write()


def _matching(step: Step, text: str) -> Step:
    return replace(step, tasks=[task for task in step.tasks if text in f"{step.section}: {task.label}"])


def _still_due(step: Step, folder: Folder) -> Step:
    return replace(step, tasks=[task for task in step.tasks if not folder.has_passed(step.section, task.label)])


def write_report(request: Request) -> int:
    """Returns the exit status."""
    started, place = time.monotonic(), _place()
    is_rehearsal = place.type != "cuda"
    folder, processes = Folder(request.path, is_rehearsal, request.resumes), _processes(place)
    checklist = Checklist(place, folder.outcomes, is_rehearsal or torch.cuda.get_device_capability(place) == (9, 0))
    seconds, matches = request.seconds or (_REHEARSAL_SECONDS if is_rehearsal else USUAL_SECONDS), 0
    if is_rehearsal:
        print(REHEARSAL, file=sys.stderr)
    if not request.resumes:
        (request.path / "log.txt").write_text("")
    with (request.path / "log.txt").open("a") as log:
        for number, (phase, share) in enumerate(parts.timetable(request.parts)):
            steps = [_matching(step, request.only) for batch in phase.batches for step in batch.steps(checklist)]
            matches += sum(len(step.tasks) for step in steps)
            due = [_still_due(step, folder) for step in ([] if number else checklist.machine()) + steps]
            run_phase(
                due, folder, log, 1 if phase.is_timed else processes, started + share * seconds - time.monotonic()
            )
    if not matches:
        raise UsageError(f"--only must be part of a check's section or label, got {request.only!r}")
    print(folder.markdown())
    verdict = "All is well" if folder.all_is_well else "SOME CHECKS DID NOT PASS"
    print(f"{verdict} after {time.monotonic() - started:.0f} s. The report is in {request.path}")
    return 0 if folder.all_is_well else 1
