"""List the compiled kernels, or remove them with `cache clear`."""

import argparse
import re
from pathlib import Path

from tabulate import tabulate

from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import cache

# HPEX_HIDET_CACHE may name a folder that holds other things, so only names that we could have made are ours.
_ENTRY = re.compile(r"\w+-(cpu|cuda|emulator)-\w+-[0-9a-f]{24}\.zip")
_DRAFT = re.compile(r"[0-9a-f]{32}\.draft")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["clear"], help="remove them; each is compiled again when needed")


def _sizes(pattern: re.Pattern[str]) -> dict[Path, int]:
    sizes = {}
    for file in sorted(cache.folder().glob("*")):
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
    print(f"Removed {_amount(entries)} from {cache.folder()}")


def run(arguments: argparse.Namespace) -> int:
    try:
        _clear() if arguments.action else _list()
    except PermissionError as error:
        raise UsageError(f"cannot {arguments.action or 'list'} {error.filename}: {error.strerror}") from None
    return 0
