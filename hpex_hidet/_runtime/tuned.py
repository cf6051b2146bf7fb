"""Finds the stored result for a call. The runtime only reads them; `tuning._store` writes.

Each device has a folder, which a process reads once.
"""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from _hpex_kernels.kernel import Kernel, next_power_of_two
from hpex_hidet._runtime import compiler, results, settings
from hpex_hidet._runtime.cache import files_in
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.recording import Site
from hpex_hidet._runtime.results import Fields, Key, Result

_warned: set[str] = set()
set_aside: set[Key] = set()
"""Results that do not count for now, so that the tuner can time a step without them."""


def folder() -> Path:
    return settings.cache_folder() / "tuning"


def folder_for(device_name: str) -> Path:
    return folder() / "-".join(re.findall(r"[a-z0-9]+", device_name.lower()))[:100]


def bucket(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(next_power_of_two, sizes))


def version_of(kernel: Kernel[Any, Any], device: Device) -> str:
    """A user's kernel has a `version`. Ours change with their sources."""
    return getattr(kernel, "version", None) or compiler.sources_digest(kernel.family, device.target)[:16]


def key_for(site: Site) -> Key:
    kernel, problem, device, sizes = site
    return Key(device.name, device.processors(), kernel.name, version_of(kernel, device), str(problem), bucket(sizes))


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def read_folder(place: Path) -> Iterator[Result]:
    for file in files_in(place, "*.[jJ][sS][oO][nN]"):
        try:
            found = results.read(file)
        except FileNotFoundError:  # another process has just stored a later result
            continue
        except (OSError, results.UnreadableFile) as error:
            cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            _warn_once(f"hpex_hidet ignores the tuning results in {file}, which {cause}")
            continue
        if others := sorted({result.key.device for result in found if folder_for(result.key.device) != place}):
            _warn_once(f"hpex_hidet ignores the tuning results in {file} that are from another device, {others[0]}")
        yield from (result for result in found if result.key.device not in others)


@functools.cache
def _stored(device: Device) -> dict[Key, Result]:
    found = () if device.target.kind == "emulator" else read_folder(folder_for(device.name))
    return results.latest(result for result in found if result.key not in set_aside)


@functools.cache
def _problems(device: Device) -> set[tuple[str, str]]:
    return {(key.kernel, key.problem) for key in _stored(device)}


def forget() -> None:
    _stored.cache_clear()
    _problems.cache_clear()


def last_change(device: Device) -> float:
    """When the device's latest result was measured, or 0."""
    return max((result.measured_at for result in _stored(device).values()), default=0.0)


def has_results(kernel: Kernel[Any, Any], problem: Any, device: Device) -> bool:
    """For any sizes."""
    return bool(problems := _problems(device)) and (kernel.name, str(problem)) in problems


def number_in(space: Sequence[Fields], result: Result) -> int | None:
    """Which member of the space the result names."""
    for number, fields in enumerate(space):
        if results.are_same(fields, result.schedule):
            return number
    _warn_once(
        f"hpex_hidet ignores the tuning result for {result.key.kernel} on {result.label:.100}, as that kernel has no "
        f"schedule {result.schedule!r:.200}. Tune it again to replace the result."
    )
    return None


def result_for(site: Site) -> Result | None:
    return _stored(site.device).get(key_for(site)) if has_results(*site[:3]) else None


def schedule_for(site: Site, space: Sequence[Any]) -> Any:
    """The member of the space that a stored result names, or else the default."""
    result = result_for(site)
    return space[(result and number_in([results.fields_of(schedule) for schedule in space], result)) or 0]
