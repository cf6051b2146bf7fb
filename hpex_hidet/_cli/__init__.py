"""The `hpex-hidet` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`. Its docstring is its help.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import hpex_hidet
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import settings
from hpex_hidet._runtime.program import CompileError
from hpex_hidet.gaudi._paths import GaudiModeError

_COMMANDS = ("demo", "info", "check", "bench", "tune", "cache", "run", "enable", "disable")
_RECORDING_COMMANDS = ("tune", "cache")


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    # An abbreviated flag would stop working as soon as another flag began the same way.
    parser = argparse.ArgumentParser("hpex-hidet", description=hpex_hidet.__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {hpex_hidet.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    # Most commands import torch, for which `run` need not wait.
    parser = _parser(words[:1] if words and words[0] in _COMMANDS else _COMMANDS)
    if not words or words[0] not in _RECORDING_COMMANDS:
        return parser.parse_args(words)
    end = words.index("--") if "--" in words else None  # argparse would mix a program's words with the command's own
    return parser.parse_args(words[:end], argparse.Namespace(program=end and list(words[end + 1 :])))


def _check_variables() -> None:
    try:
        settings.strict()
        settings.emulated_arch()
    except ValueError as error:
        raise UsageError(error) from None


def main(command_line: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if command_line is None else command_line
    try:
        arguments = _parse(words)
        _check_variables()
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except (UsageError, GaudiModeError, CompileError) as error:
        message = str(error).strip()  # a compiler's log follows the first line
        print(f"hpex-hidet: {message if isinstance(error, CompileError) else message.splitlines()[0]}", file=sys.stderr)
        return 1 if isinstance(error, CompileError) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 128 + signal.SIGPIPE
