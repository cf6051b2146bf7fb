"""Writes tuning results, and carries them between machines.

Each result is a new file that appears by one rename, and only then are the earlier files for its key removed. So
writers need no lock, and a file that cannot be read is never touched.
"""

import contextlib
import hashlib
import math
import os
import re
import tempfile
import time
import uuid
import warnings
from pathlib import Path

import torch

from hpex_hidet._runtime import cache, plans, results, tuned
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.results import Key, Result, UnreadableFile
from hpex_hidet.tuning._builtin import KERNELS


def check_writable() -> None:
    try:
        tuned.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=tuned.folder()).close()
    except OSError as error:
        advice = "set HPEX_HIDET_CACHE to a writable folder"
        raise OSError(error.errno, f"cannot store results in {tuned.folder()} ({error.strerror}); {advice}") from None


def stamp_for(key: Key) -> float:
    """The time, or later if a stored result came from a clock that ran ahead, and would never be replaced."""
    stored = [result.measured_at for result in tuned.read_folder(tuned.folder_for(key.device)) if result.key == key]
    return max(time.time(), math.nextafter(max(stored, default=0), math.inf))


def _stem(key: Key) -> str:
    digest = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9]', '_', key.kernel)[:64]}-{digest[:16]}"


def save(result: Result) -> None:
    folder, stem = tuned.folder_for(result.key.device), _stem(result.key)
    own = folder / f"{stem}-{uuid.uuid4().hex[:12]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    results.write(own, [result])
    for file in folder.glob(f"{stem}-*.json"):
        with contextlib.suppress(OSError, UnreadableFile):
            found = results.read(file)
            # Of two writers, each must come to the same view of which file goes.
            if [r.key for r in found] == [result.key] and (found[0].measured_at, file) < (result.measured_at, own):
                file.unlink()


def _skipped_file(key: Key) -> Path:
    return tuned.folder_for(key.device) / "skipped" / f"{_stem(key)}.json"


def note_skipped(result: Result) -> None:
    """Keeps the default's time apart from the results, as the case may be worth tuning in another program."""
    (file := _skipped_file(result.key)).parent.mkdir(parents=True, exist_ok=True)
    results.write(file, [result])


def seconds_when_skipped(key: Key) -> float | None:
    try:
        return next((result.seconds for result in results.read(_skipped_file(key)) if result.key == key), None)
    except (OSError, UnreadableFile):  # it is only timed again
        return None


def everything() -> list[Result]:
    found = (result for folder in cache.files_in(tuned.folder(), "*/") for result in tuned.read_folder(folder))
    return sorted(results.latest(found).values(), key=lambda result: result.key)


def _path(file: str | os.PathLike[str]) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a path, got {type(file).__name__}")
    return Path(file).expanduser()


def export_results(file: str | os.PathLike[str]) -> int:
    """Writes every stored result to one JSON file, and returns how many there are."""
    results.write(_path(file), stored := everything())
    return len(stored)


def _devices_here() -> dict[str, Device]:
    places = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    return {device.name: device for device in map(plans.device_for, places) if not isinstance(device, str)}


def is_outdated(result: Result) -> bool:
    """Whether it is for a device here, and for another version of one of our kernels."""
    kernel, device = KERNELS.get(result.key.kernel), _devices_here().get(result.key.device)
    return bool(kernel and device and result.key.kernel_version != tuned.version_of(kernel, device))


def import_results(file: str | os.PathLike[str]) -> int:
    """Stores the results in an exported file, and returns how many were new. Of two for one case, the later stays.

    A file that is damaged or from a newer release is ignored with a warning, and so are results for devices that this
    machine does not have, or for other versions of our kernels. One that cannot be opened raises `OSError`.
    """
    try:
        offered = results.latest(results.read(_path(file))).values()
    except UnreadableFile as cause:
        warnings.warn(f"hpex_hidet ignores the tuning results in {file}, which {cause}", stacklevel=2)
        return 0
    here = _devices_here()
    if others := sorted({result.key.device for result in offered} - set(here)):
        warnings.warn(
            f"hpex_hidet ignores the tuning results in {file} that are from another device: {', '.join(others):.300}. "
            f"This machine has {', '.join(dict.fromkeys(here))}.",
            stacklevel=2,
        )
    if outdated := sorted({result.key.kernel for result in offered if is_outdated(result)}):
        warnings.warn(
            f"hpex_hidet ignores the tuning results in {file} that are for another version of a kernel, and so do not "
            f"apply: {', '.join(outdated)}. Tune those again.",
            stacklevel=2,
        )
    known = {result.key: result.measured_at for result in everything()}
    new = [r for r in offered if r.key.device in here and not is_outdated(r) and r.measured_at > known.get(r.key, 0)]
    for result in new:
        save(result)
    plans.forget()
    return len(new)
