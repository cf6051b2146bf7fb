"""Runs tasks in a child process, so that a crash, a hang or a poisoned CUDA context costs one task and no more."""

import faulthandler
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, Literal

from hpex_hidet._runtime import settings

Status = Literal["passed", "skipped", "failed", "crashed", "hung", "not run"]

_START_SECONDS = 120  # to import torch, which is not charged to the first task
_GRACE_SECONDS = 5
_STDERR = 2


@dataclass(frozen=True)
class Finding:
    """What a task returns. It may also raise, which is a failure."""

    status: Status
    detail: str = ""
    data: Any = None


@dataclass(frozen=True)
class Task:
    label: str
    work: Callable[[], Finding]
    """Must be picklable."""
    seconds: float
    """After so long it counts as hung."""


@dataclass(frozen=True)
class Outcome:
    label: str
    status: Status
    detail: str
    data: Any
    seconds: float

    @property
    def is_good(self) -> bool:
        return self.status in ("passed", "skipped")


def on_a_new_thread(work: Callable[[], Any]) -> Any:
    """It has none of the caller's modes. An executor would refuse it once the main thread has returned."""
    future = Future[Any]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return future.result()


def says_out_of_memory(text: str) -> bool:
    """Torch's allocator, its lazy loads, the driver and Python each have their own words."""
    return bool(re.search("out[ _]?of[ _]?memory|MemoryError|can't allocate memory", text, re.IGNORECASE))


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def serve(descriptor: int) -> None:
    """The child's side."""
    faulthandler.enable()
    with Connection(descriptor) as parent:
        while True:
            try:
                task: Task = parent.recv()
            except EOFError:
                return
            parent.send("started")
            # This watchdog shows where a task hangs, and ends the child even if its parent has been killed.
            faulthandler.dump_traceback_later(task.seconds, exit=True)
            try:
                finding = task.work()
            except Exception as error:
                print(f"{task.label}:\n{traceback.format_exc()}", file=sys.stderr)
                finding = Finding("failed", one_line(error))
            faulthandler.cancel_dump_traceback_later()
            parent.send(finding)


class _Child:
    def __init__(self, log: IO[str] | int, stop: threading.Event, variables: Mapping[str, str]) -> None:
        self._stop = stop
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=settings.for_a_child(**variables),
                process_group=0,  # so that Ctrl-C reaches only the parent, and `kill` reaches any compiler too
            )

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not self._connection.poll(0.1):
            if self._process.poll() is not None and not self._connection.poll():
                raise EOFError  # a process that it forked may still hold the pipe open
            if self._stop.is_set() or time.monotonic() > deadline:
                raise TimeoutError
        return self._connection.recv()

    def run(self, task: Task) -> Finding:
        started, hung = time.monotonic(), Finding("hung", f"no result in {task.seconds:g} s")
        try:
            self._connection.send(task)
            self._receive(_START_SECONDS)
            started = time.monotonic()
            finding: Finding = self._receive(task.seconds + _GRACE_SECONDS)
            return finding
        except TimeoutError:
            return Finding("not run", "out of time") if self._stop.is_set() else hung
        except (EOFError, ConnectionError):
            status = self._exit_status()
            if status == 1 and time.monotonic() - started > 0.9 * task.seconds:  # the watchdog
                return hung
            return Finding("crashed", str(signal.strsignal(-status)) if status < 0 else f"exit status {status}")

    def _exit_status(self) -> int:
        try:
            return self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:  # stuck in a GPU's driver
            return -signal.SIGKILL

    def kill(self) -> None:
        self._connection.close()
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._exit_status()


class Worker:
    """Runs tasks in one child, which keeps its state. After any failure, the next task gets a new one."""

    def __init__(self, log: IO[str] | int, stop: threading.Event, variables: Mapping[str, str] | None = None) -> None:
        self._log, self._stop, self._variables = log, stop, variables or {}
        self._child: _Child | None = None

    def start(self) -> _Child:
        self._child = self._child or _Child(self._log, self._stop, self._variables)
        return self._child

    def run(self, task: Task) -> Outcome:
        started = time.monotonic()
        finding = Finding("not run", "out of time") if self._stop.is_set() else self.start().run(task)
        outcome = Outcome(task.label, finding.status, finding.detail, finding.data, time.monotonic() - started)
        if not outcome.is_good:
            self.close()
        return outcome

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


def run_tasks(
    tasks: Iterable[Task], log: IO[str] | int = _STDERR, stop: threading.Event | None = None
) -> Generator[Outcome, None, None]:
    """One outcome for each task, in order."""
    with closing(Worker(log, stop or threading.Event())) as worker:
        yield from map(worker.run, tasks)
