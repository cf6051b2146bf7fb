"""What this kind of GPU and driver has shown: which programs are right, and which calls are faster in torch.

Each verdict is a small file in the cache. One that cannot be read is found again, and one that cannot be written lasts
as long as the process.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from hpex_hidet._runtime import results, settings, tuned
from hpex_hidet._runtime.cache import files_in
from hpex_hidet._runtime.device import CudaDevice

_FORMAT, _VERSION = "hpex-hidet verdict", 1

_known: dict[Path, "Verdict"] = {}


class Verdict(NamedTuple):
    test: Literal["check", "race"]
    name: str
    """Of the kernel that was checked, or of the op that was raced."""
    subject: str
    """Which of its programs, or which kind of call."""
    passed: bool
    """Whether ours is used."""
    finding: str


def folder() -> Path:
    return settings.cache_folder() / "verdicts"


def _folder_for(device: CudaDevice) -> Path:
    return folder() / tuned.folder_for(f"{device.name} {device.driver}").name


def _file(device: CudaDevice, key: str) -> Path:
    return _folder_for(device) / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _read(file: Path) -> Verdict | None:
    try:
        document = results.read_document(file, _FORMAT, _VERSION)
        return Verdict(*(document[field] for field in Verdict._fields))
    except (OSError, KeyError, results.UnreadableFile):
        return None


def find(device: CudaDevice, key: str) -> Verdict | None:
    file = _file(device, key)
    if file not in _known and (verdict := _read(file)):
        _known[file] = verdict
    return _known.get(file)


def keep(device: CudaDevice, key: str, verdict: Verdict, *, lasts: bool = True) -> None:
    """A verdict that says more about the moment than about the machine must not outlast the process."""
    file = _file(device, key)
    _known[file] = verdict
    if lasts:
        with contextlib.suppress(OSError):  # the cache of programs warns of such a folder
            file.parent.mkdir(parents=True, exist_ok=True)
            results.write_document(file, _FORMAT, _VERSION, **verdict._asdict())


def stored(device: CudaDevice) -> Iterator[Verdict]:
    return filter(None, map(_read, files_in(_folder_for(device), "*.json")))
