"""Compiled programs on disk: one zip file each, named by a hash of all that went into it.

An entry is published by one rename and checked against its CRCs when read, so processes share the folder without
locks. The cache only saves time: an entry that cannot be read is built again, and one that cannot be written is lost.
"""

import contextlib
import dataclasses
import glob
import json
import uuid
import warnings
import zipfile
from pathlib import Path

from hpex_hidet._runtime import settings
from hpex_hidet._runtime.program import Program, Stage

_unwritable: set[Path] = set()


def folder() -> Path:
    return settings.cache_folder() / "kernels"


def files_in(place: Path, pattern: str) -> list[Path]:
    """None where the folder cannot be reached."""
    return [place / name for name in sorted(glob.glob(pattern, root_dir=place))]  # noqa: PTH207  Path.glob may raise


def entries() -> list[Path]:
    return files_in(folder(), "*.zip")


def read(key: str) -> Program | None:
    try:
        with zipfile.ZipFile(folder() / f"{key}.zip") as entry:
            about = json.loads(entry.read("about.json"))
            if about.pop("key") != key:
                return None
            del about["description"]
            about["stages"] = [Stage(**stage) for stage in about["stages"]]
            return Program(entry.read("source.cpp").decode(), binary=entry.read("binary"), **about)
    except Exception:  # zipfile has no one exception for damage
        return None


def write(key: str, program: Program, description: str) -> None:
    about = {"key": key, "description": description, **dataclasses.asdict(program)}
    source, binary = about.pop("source"), about.pop("binary")
    draft = folder() / f"{uuid.uuid4().hex}.draft"
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED) as entry:
            entry.writestr("about.json", json.dumps(about, indent=1))
            entry.writestr("source.cpp", source)
            entry.writestr("binary", binary)
        draft.replace(folder() / f"{key}.zip")
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if folder() in _unwritable:
            return
        _unwritable.add(folder())
        warnings.warn(
            f"hpex_hidet cannot write to its cache {folder()} ({error.strerror}), so each process will compile its "
            "kernels again. Set HPEX_HIDET_CACHE to a writable folder.",
            stacklevel=1,
        )
