import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

from hpex_hidet._cases.accuracy import measure
from hpex_hidet._runtime import events


def assert_accurate(sample, make, grad=None):
    failures = [str(comparison) for comparison in measure(sample, make, grad) if not comparison.passed]
    assert not failures, f"{sample.label}: {'; '.join(failures)}"


@contextmanager
def recorded(kind):
    """Collects the runtime's events of one kind."""
    seen = []
    with events.subscribe(lambda event: seen.append(event) if isinstance(event, kind) else None):
        yield seen


def run_python(code, *, check=True, **variables):
    """Runs `code` in a new process, with further environment variables."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
