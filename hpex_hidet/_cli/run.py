"""Run a program that was written for a Gaudi: a script, `-m MODULE`, or any command."""

import argparse
import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from hpex_hidet._cli.errors import UsageError
from hpex_hidet.gaudi import _paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script or a command, and its arguments")


def search_path() -> str:
    """As if this environment were activated, so that `python` and `torchrun` are its own."""
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def command_for(module: list[str] | None, program: list[str]) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *program]
    if not (program := program[1:] if program[:1] == ["--"] else program):
        raise UsageError("expected a script, `-m MODULE` or a command, got none")
    name, *arguments = program
    executable = shutil.which(name, path=search_path())
    if Path(name).is_file() and (name.lower().endswith(".py") or not (executable or name.lower().endswith(".sh"))):
        return [sys.executable, *program]
    if not executable:
        problem = "is not executable" if Path(name).exists() else "is neither a file nor a command on the PATH"
        raise UsageError(f"cannot run {name!r}, which {problem}")
    return [executable, *arguments]


def run(arguments: argparse.Namespace) -> NoReturn:
    command = command_for(arguments.module, arguments.program)
    _paths.refuse_beside_intels_package()
    os.environ["PATH"] = search_path()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell script would inherit that
    try:
        # The program takes this process over, so it gets the signals and gives the exit status.
        os.execve(command[0], command, {**os.environ, **_paths.child_variables()})
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}; check its `#!` line and line endings") from None
