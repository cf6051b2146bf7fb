"""Runs another program from inside a task."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import hpex_hidet
from hpex_hidet._runtime.isolation import Finding

EXAMPLES = Path(hpex_hidet.__file__).parents[1] / "examples"
SPARE_SECONDS = 10
"""By which a task must outlast its program. If the task ended first, nothing would stop a program that hangs."""


def run(command: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None) -> Finding:
    """The data is what it printed, which also goes to the log."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:  # a pipe would wait for its children too
        program = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **(variables or {})})
        try:
            status = program.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
            program.terminate()  # which lets a launcher stop its ranks. What is left is killed with this process
        output.seek(0)
        text = output.read()
    print(*command, f"\n{text}", file=sys.stderr)
    if status is None:
        return Finding("hung", f"no result in {seconds:g} s", text)
    last_line = text.strip().rpartition("\n")[2]
    return Finding("failed", f"exit status {status}: {last_line}", text) if status else Finding("passed", "", text)
