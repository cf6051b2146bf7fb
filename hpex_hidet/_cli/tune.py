"""Find the fastest schedules for ops, or for the calls that `tune -- python train.py` makes, and store them."""

import argparse
import math
import sys
import warnings
from pathlib import Path
from typing import Any

from tabulate import tabulate

from hpex_hidet._cases.case import Flag
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli import workloads
from hpex_hidet._cli.common import known_ops
from hpex_hidet._cli.errors import UsageError, file_errors
from hpex_hidet._runtime import settings, tuned
from hpex_hidet.tuning import Report, _store, _tuner
from hpex_hidet.tuning._recorder import Job, Wanted

_FLAGS = list(dict.fromkeys(flag for cases in ALL_CASES.values() for flag in cases.flags))


def _option(flag: Flag) -> str:
    return f"--{flag.name.replace('_', '-')}"


def _ops_with(flag: Flag) -> str:
    return " and ".join(name for name, cases in ALL_CASES.items() if flag in cases.flags)


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")


def _size(text: str) -> int:
    if len(sizes := workloads.shape(text)) > 1:
        raise argparse.ArgumentTypeError(f"expected one number, got {text!r}")
    return sizes[0]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [OP ... | --recording FILE | -- COMMAND ...]"
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"{', '.join(ALL_CASES)} (default: all)")
    parser.add_argument("--budget", type=_seconds, metavar="SECONDS", help="the most to spend; a rerun goes on")
    parser.add_argument("--retune", action="store_true", help="also tune the cases that have a stored result")
    parser.add_argument("--save-recording", type=Path, metavar="FILE", help="keep the calls that COMMAND makes")
    parser.add_argument("--recording", type=Path, metavar="FILE", help="tune the calls that FILE holds")

    shapes = parser.add_argument_group("shapes, in place of those that `bench` uses for the ops")
    shapes.add_argument("--shape", type=workloads.shape, action="append", help="of the first tensor; may be repeated")
    shapes.add_argument("--dtype", type=str.lower, choices=["bfloat16", "float16", "float32"], help="default: bfloat16")
    for flag in _FLAGS:
        form: dict[str, Any] = {"action": "store_true"} if flag.is_switch else {"type": _size, "metavar": "N"}
        shapes.add_argument(_option(flag), help=f"for {_ops_with(flag)} ({flag.help})", **form)

    stored = parser.add_argument_group("stored results, in place of tuning").add_mutually_exclusive_group()
    stored.add_argument("--list", action="store_true", help="print them")
    stored.add_argument("--export", type=Path, metavar="FILE", help="write them all to FILE")
    stored.add_argument("--import", type=Path, metavar="FILE", dest="import_", help="add those in FILE")


def _refuse_idle_flags(given: argparse.Namespace) -> None:
    """A flag that would have no effect is a mistake."""
    sources = [source for source in (given.ops or None, given.recording, given.program) if source is not None]
    flags = [flag for flag in _FLAGS if getattr(given, flag.name)]
    taken = {flag for op in known_ops(given.ops, ALL_CASES) for flag in ALL_CASES[op].flags}
    tunes = sources or given.budget or given.retune
    for is_wrong, message in (
        (len(sources) > 1, "give only one of OP, --recording and `-- COMMAND`"),
        ((given.list or given.export or given.import_) and tunes, "--list, --export and --import stand alone"),
        (given.save_recording and given.program is None, "--save-recording needs `-- COMMAND`"),
        (given.shape and not given.ops, "--shape needs an OP"),
        ((given.dtype or flags) and not given.shape, "shape flags need --shape"),
        *((flag not in taken, f"{_option(flag)} is for {_ops_with(flag)}") for flag in flags),
    ):
        if is_wrong:
            raise UsageError(message)


def _amount(count: int) -> str:
    return f"{count} {'result' if count == 1 else 'results'}"


def _list() -> None:
    rows = [
        (
            result.key.device,
            result.key.processors,
            result.key.kernel,
            result.label + " (outdated: the kernel has changed)" * _store.is_outdated(result),
            result.default_seconds / result.seconds,
        )
        for result in _store.everything()
    ]
    if rows:
        print(tabulate(rows, ["Device", "Processors", "Kernel", "Call", "Gain"], floatfmt=".2f"), end="\n\n")
    print(f"{_amount(len(rows))} in {tuned.folder()}")


def _import(file: Path) -> int:
    with warnings.catch_warnings(record=True, action="always") as caught:
        count = _store.import_results(file)
    assert caught is not None
    for warning in caught:
        print(warning.message, file=sys.stderr)
    print(f"Imported {_amount(count)} from {file}")
    return 1 if caught and not count else 0


def _jobs(given: argparse.Namespace, ops: list[str], wanted: Wanted) -> tuple[list[Job], bool]:
    if given.program is not None:
        return workloads.of_program(given.program, wanted, given.save_recording)
    if given.recording:
        return workloads.of_recording(given.recording, wanted), True
    return workloads.of_shapes(ops, given, wanted) if given.shape else workloads.of_benchmarks(ops, wanted), True


def _tune(given: argparse.Namespace) -> int:
    ops, report = known_ops(given.ops, ALL_CASES) or list(ALL_CASES), Report()
    if settings.emulated_arch():
        raise UsageError("the emulator's time says nothing of a GPU's; unset HPEX_HIDET_BACKEND to tune this machine")
    _store.check_writable()
    wanted: Wanted = "all" if given.retune else "new"
    jobs, went_well = _jobs(given, ops, wanted)
    try:
        _tuner.run(jobs, report, given.budget, wanted, is_program=given.program is not None or bool(given.recording))
    finally:
        print(report)
    return 0 if jobs and went_well and all(case.status != "failed" for case in report.cases) else 1


def run(arguments: argparse.Namespace) -> int:
    _refuse_idle_flags(arguments)
    with file_errors():
        if arguments.import_:
            return _import(arguments.import_)
        if arguments.export:
            print(f"Exported {_amount(_store.export_results(arguments.export))} to {arguments.export}")
        elif arguments.list:
            _list()
        else:
            return _tune(arguments)
    return 0
