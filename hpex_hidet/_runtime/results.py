"""Tuning results, and the JSON files that hold them. The cache and an export have the same format."""

import dataclasses
import json
import math
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_FORMAT, _VERSION = "hpex-hidet tuning results", 1
_MOST_BYTES = 64 << 20

Fields = Mapping[str, Any]
"""A schedule as plain data."""


class Key(NamedTuple):
    device: str
    processors: int
    """Torch's threads on the CPU, multiprocessors on a GPU."""
    kernel: str
    kernel_version: str
    problem: str
    bucket: tuple[int, ...]


@dataclass(frozen=True)
class Result:
    key: Key
    schedule: Fields
    """Only ever compared with the members of a kernel's space: it may have come from anywhere."""
    label: str
    seconds: float
    default_seconds: float
    measured_at: float
    """In seconds since 1970. Of two results with one key, the later counts."""


class UnreadableFile(ValueError):
    """The message says why, as the end of a sentence about the file."""


def fields_of(schedule: Any) -> dict[str, Any]:
    """As they read back from a file."""
    fields = schedule._asdict() if hasattr(schedule, "_asdict") else {"schedule": schedule}
    return json.loads(json.dumps(fields, default=repr))


def are_same(first: Fields, second: Fields) -> bool:
    """In type too, for Python holds 1, 1.0 and True to be equal."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _field(entry: Any, name: str, kind: type) -> Any:
    value = entry.get(name) if isinstance(entry, dict) else None
    if kind is float and type(value) is int and value.bit_length() < 64:  # other tools write 1.0 as 1
        value = float(value)
    if type(value) is not kind or (isinstance(value, float) and not 0 < value < math.inf):
        raise UnreadableFile(f"is damaged: {name!r} is missing or holds {value!r:.40}")
    return value


def _result(entry: Any) -> Result:
    bucket = tuple(_field({"bucket": size}, "bucket", int) for size in _field(entry, "bucket", list))
    texts = (_field(entry, name, str) for name in ("kernel", "kernel_version", "problem"))
    key = Key(_field(entry, "device", str), _field(entry, "processors", int), *texts, bucket=bucket)  # type: ignore[misc]
    times = (_field(entry, name, float) for name in ("seconds", "default_seconds", "measured_at"))
    return Result(key, _field(entry, "schedule", dict), _field(entry, "label", str), *times)


def read_document(file: Path, format_name: str, newest_version: int) -> dict[str, Any]:
    """A JSON object that names its format and version. Raises `OSError` or `UnreadableFile`."""
    with file.open("rb") as stream:
        if len(data := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise UnreadableFile(f"is larger than the limit of {_MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(data)  # from bytes, it minds a byte order mark
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"is damaged: it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise UnreadableFile(f"is damaged or of another kind: its 'format' is not {format_name!r}")
    if (version := _field(document, "version", int)) > newest_version:
        raise UnreadableFile(f"has the newer format {version}, and this release reads up to {newest_version}")
    return document


def write_document(file: Path, format_name: str, version: int, **contents: Any) -> None:
    """By one rename, so that a reader or a kill never meets half a file."""
    text = json.dumps({"format": format_name, "version": version, **contents}, indent=1) + "\n"
    if file.exists() and not file.is_file():  # a rename would replace a pipe or a device
        file.write_text(text)
        return
    draft = file.resolve().with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_text(text)
        draft.replace(file.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        if draft.exists():
            draft.unlink()


def read(file: Path) -> list[Result]:
    return [_result(entry) for entry in _field(read_document(file, _FORMAT, _VERSION), "results", list)]


def _entry(result: Result) -> dict[str, Any]:
    entry = dataclasses.asdict(result)
    return {**entry.pop("key")._asdict(), **entry}


def write(file: Path, results: Iterable[Result]) -> None:
    write_document(file, _FORMAT, _VERSION, results=[_entry(result) for result in results])


def latest(results: Iterable[Result]) -> dict[Key, Result]:
    return {result.key: result for result in sorted(results, key=lambda result: result.measured_at)}
