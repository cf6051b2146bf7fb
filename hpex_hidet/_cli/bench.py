"""Time each op beside what you would call instead, and print Markdown tables."""

import argparse
from pathlib import Path

from hpex_hidet._bench import machine, report, suites
from hpex_hidet._bench.result import Result
from hpex_hidet._cli.common import device_with_kernels, known_ops, progress
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help=f"{', '.join(suites.NAMES)} (default: all but the last four)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")


def _write(file: Path, text: str, mode: str = "w") -> None:
    try:
        with file.open(mode) as stream:
            stream.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None


def run(arguments: argparse.Namespace) -> int:
    names = known_ops(arguments.ops, suites.NAMES) or [
        name for name in suites.NAMES if name not in suites.ONLY_WHEN_NAMED
    ]
    if settings.emulated_arch():
        raise UsageError("the emulator's time says nothing of a GPU's; unset HPEX_HIDET_BACKEND to time this machine")
    device = device_with_kernels()
    try:
        jobs = {name: suites.jobs(name, device) for name in names}
    except ImportError as error:
        raise UsageError(f"`bench model` needs {error.name or 'transformers'}: `pip install transformers`") from None
    if arguments.json:
        _write(arguments.json, "", mode="a")  # refuse now, and keep the old figures until there are new ones

    about = machine.prepare(device)
    print(report.heading(about), flush=True)
    results: list[Result] = []
    by_op: dict[str, list[Result]] = {}
    for name in names:
        by_op[name] = [job() for job in progress(jobs[name], name)]
        results += by_op[name]
        if arguments.json:
            _write(arguments.json, report.as_json(about, results))
        print(f"\n{report.tables(by_op[name])}", flush=True)
    if len(by_op) > 1:
        print(f"\n{report.summary(by_op)}")
    return 1 if any(result.failure for result in results) else 0
