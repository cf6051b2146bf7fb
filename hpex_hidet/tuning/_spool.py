"""Records another program, with all of its processes, through a private folder.

A job is a file from its first call on, and each call adds a byte to its tally. So nothing waits for a clean exit.
"""

import functools
import hashlib
import os
import pickle
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from hpex_hidet._runtime.recording import SPOOL_VARIABLE, Origin, Site
from hpex_hidet.tuning._recorder import Job, Recorder, Wanted

_SECONDS_TO_STOP = 10


@functools.cache
def _recorder(folder: str) -> Recorder:
    return Recorder(cast(Wanted, Path(folder, "wanted").read_text()))


def report(folder: str, site: Site, origin: Origin) -> None:
    """The recorded program's side."""
    try:
        if not (job := _recorder(folder).note(site, origin)):
            return
        file = Path(folder, hashlib.sha256(repr((job.key, job.obstacle)).encode()).hexdigest())
        with file.with_suffix(".tally").open("ab") as tally:
            tally.write(b".")
        if not file.with_suffix(".job").exists():
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
                pickle.dump(job, draft)
            Path(draft.name).replace(file.with_suffix(".job"))
    except FileNotFoundError:
        if Path(folder, "wanted").exists():  # otherwise this process has outlived the recording, and carries on
            raise


def _wait(process: subprocess.Popen[bytes]) -> int | None:
    try:
        return process.wait()
    except KeyboardInterrupt:  # the terminal has sent it to the program too
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            pass
        finally:
            process.kill()
        return None


def record(command: Sequence[str], variables: Mapping[str, str], wanted: Wanted) -> tuple[list[Job], int | None]:
    """The jobs, and the program's exit status, which is None if Ctrl-C ended it."""
    with tempfile.TemporaryDirectory(prefix="hpex_hidet-", ignore_cleanup_errors=True) as folder:
        Path(folder, "wanted").write_text(wanted)
        with subprocess.Popen(command, env={**os.environ, **variables, SPOOL_VARIABLE: folder}) as process:
            status = _wait(process)
        jobs = []
        for file in sorted(Path(folder).glob("*.job")):
            jobs.append(job := pickle.loads(file.read_bytes()))
            job.calls = file.with_suffix(".tally").stat().st_size
        return jobs, status
