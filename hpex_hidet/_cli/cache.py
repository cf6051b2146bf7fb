"""List the compiled kernels, remove them with `cache clear`, or compile ahead of time with `cache build`."""

import argparse
import re
import sys
from pathlib import Path

from tabulate import tabulate

from hpex_hidet._cli.errors import UsageError, file_errors
from hpex_hidet._runtime import cache, settings

# HPEX_HIDET_CACHE may name a folder that holds other things, so only names that we could have made are ours.
_ENTRY = re.compile(r"\w+-(cpu|cuda|emulator)-\w+-[0-9a-f]{24}\.zip")
_DRAFT = re.compile(r"[0-9a-f]{32}\.draft")
_VERDICT = re.compile(r"[0-9a-f]{32}\.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [clear | build --recording FILE | build [--save-recording FILE] -- COMMAND ...]"
    parser.add_argument(
        "action",
        nargs="?",
        choices=["clear", "build"],
        help="clear: remove them and their verdicts, but not tuning results; build: compile all that a program needs",
    )
    parser.add_argument("--recording", type=Path, metavar="FILE", help="build for the calls that FILE holds")
    parser.add_argument("--save-recording", type=Path, metavar="FILE", help="keep the calls that COMMAND makes")


def _sizes(pattern: re.Pattern[str]) -> dict[Path, int]:
    sizes = {}
    for file in cache.files_in(cache.folder(), "*"):
        try:
            if pattern.fullmatch(file.name) and not file.is_dir():
                sizes[file] = file.lstat().st_size
        except FileNotFoundError:  # another process has just removed it
            continue
    return sizes


def _kibibytes(size: int) -> str:
    return f"{size / 1024:,.0f} KiB"


def _amount(sizes: dict[Path, int]) -> str:
    return f"{len(sizes)} {'program' if len(sizes) == 1 else 'programs'}, {_kibibytes(sum(sizes.values()))}"


def summary() -> str:
    return f"{_amount(_sizes(_ENTRY))} in {cache.folder()}"


def _list() -> None:
    groups: dict[tuple[str, str], list[int]] = {}
    for file, size in _sizes(_ENTRY).items():
        kernel, kind, arch, _ = file.name.split("-")
        groups.setdefault((kernel, f"{kind} {arch}"), []).append(size)
    rows = [(*group, len(sizes), _kibibytes(sum(sizes))) for group, sizes in groups.items()]
    if rows:
        print(tabulate(rows, ["Kernel", "Target", "Programs", "Size"], colalign=["left", "left", "right", "right"]))
        print()
    print(summary())


def _clear() -> None:
    entries = _sizes(_ENTRY)
    for file in [*entries, *_sizes(_DRAFT)]:
        file.unlink(missing_ok=True)
    for file in cache.files_in(settings.cache_folder(), "verdicts/*/*.json"):
        if _VERDICT.fullmatch(file.name):
            file.unlink(missing_ok=True)
    print(f"Removed {_amount(entries)} from {cache.folder()}")


def _build(arguments: argparse.Namespace) -> int:
    from hpex_hidet._cli import workloads  # it imports torch, for which listing need not wait
    from hpex_hidet.tuning import _building

    if arguments.recording:
        jobs, went_well = workloads.of_recording(arguments.recording, "none"), True
    else:
        jobs, went_well = workloads.of_program(arguments.program, "none", arguments.save_recording)
    if not jobs:
        print("hpex-hidet: no kernel was called, so there is nothing to build", file=sys.stderr)
        return 1
    _building.build(jobs)
    print(summary())
    return 0 if went_well else 1


def run(arguments: argparse.Namespace) -> int:
    sources = (arguments.recording is not None) + (arguments.program is not None)
    if sources != (arguments.action == "build"):
        raise UsageError("`cache build`, and nothing else, takes either --recording FILE or `-- COMMAND`")
    if arguments.save_recording and arguments.program is None:
        raise UsageError("--save-recording needs `-- COMMAND`")
    if arguments.action == "build":
        with file_errors():
            return _build(arguments)
    try:
        _clear() if arguments.action else _list()
    except PermissionError as error:
        raise UsageError(f"cannot {arguments.action or 'list'} {error.filename}: {error.strerror}") from None
    return 0
