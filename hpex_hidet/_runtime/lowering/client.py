"""Asks the compile worker for a kernel's source.

Hidet changes the process that imports it (its recursion limit, stack limit and multiprocessing start method), and
its front end is not thread-safe. So it lives in one child process, started at the first cache miss.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import settings
from hpex_hidet._runtime.program import CompileError, Program

_lock = threading.Lock()
_worker: subprocess.Popen[bytes] | None = None


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.worker"]
    environment = settings.for_a_child(OMP_NUM_THREADS="1", PT_HPU_AUTOLOAD="0")
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0)


@atexit.register
def _stop() -> None:
    global _worker
    if worker := _worker:
        _worker = None
        with contextlib.suppress(BrokenPipeError), worker:
            worker.kill()


def _forget_after_fork() -> None:
    global _lock, _worker
    _lock, _worker = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_after_fork)


def lower(builder: str, problem: Any, schedule: Any, target: Target) -> Program:
    global _worker
    with _lock:
        if _worker is None or _worker.poll() is not None:
            _stop()
            _worker = _start()
        assert _worker.stdin and _worker.stdout
        try:
            _worker.stdin.write(pickle.dumps((builder, problem, schedule, target)))
            _worker.stdin.flush()
            reply: Program | str = pickle.load(_worker.stdout)
        except (EOFError, BrokenPipeError):
            _stop()
            raise CompileError(
                "The compile worker stopped; its own message is above. It needs `pip install hidet==0.6.1`."
            ) from None
        except BaseException:
            _stop()  # after Ctrl-C, its late reply would answer the next request
            raise
    if isinstance(reply, str):
        raise CompileError(f"Hidet could not lower {builder} for {problem}:\n{reply}")
    return reply
