"""A program's calls as a JSON file. It names no device, so it can be tuned or built for on another machine."""

import base64
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._ops._core import catalog, checks
from hpex_hidet._ops._core.geometry import Geometry, count_from, dtype_name
from hpex_hidet._runtime import results
from hpex_hidet._runtime.results import UnreadableFile
from hpex_hidet.tuning._builtin import BuiltinSubject, Call
from hpex_hidet.tuning._recorder import Job, Recorder, Wanted

_FORMAT, _VERSION = "hpex-hidet recording", 1
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_DTYPES = {dtype_name(dtype): dtype for dtype in (*checks.NAMES, *_INTEGERS)}


def _encoded(value: Any) -> Any:
    if isinstance(value, Geometry):
        values = value.values and base64.b64encode(value.values).decode()
        return {**value._asdict(), "dtype": dtype_name(value.dtype), "values": values}
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    # No other text gets from a file to a kernel's builder.
    if isinstance(value, str) and not any(value in op.words for op in catalog.every_op().values()):
        raise ValueError(f"no op takes {value!r:.40}")
    if not isinstance(value, dict):
        return value
    if "shape" not in value:
        return _DTYPES[value["dtype"]]
    shape, strides = (tuple(map(count_from, value[name])) for name in ("shape", "strides"))
    dtype, values = _DTYPES[value["dtype"]], value["values"] and base64.b64decode(value["values"])
    return Geometry(shape, strides, dtype, count_from(value["offset"]), values)


def save(file: Path, jobs: Iterable[Job]) -> None:
    """Users' kernels are left out: they are code, which only their program has."""
    counts = {job.subject.call: job.calls for job in jobs if isinstance(job.subject, BuiltinSubject)}
    calls = [{**call._asdict(), "arguments": _encoded(call.arguments), "count": n} for call, n in counts.items()]
    results.write_document(file, _FORMAT, _VERSION, calls=calls)


def load(file: Path, place: torch.device, wanted: Wanted) -> list[Job]:
    """The jobs that the calls make on `place`. Raises `OSError` or `UnreadableFile`."""
    recorder, entries = Recorder(wanted), results.read_document(file, _FORMAT, _VERSION).get("calls")
    if not isinstance(entries, list):
        raise UnreadableFile("is damaged: it has no list of 'calls'")
    for number, entry in enumerate(entries):
        try:
            call = Call(entry["op"], _decoded(entry["arguments"]), entry["deterministic"])
            with deterministic_mode(call.deterministic):
                for site in call.replay.sites(place):
                    recorder.note(site, call, count_from(entry["count"]))
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError, zlib.error) as error:
            raise UnreadableFile(f"is damaged, or too large for this device: in call {number}, {error!r}") from None
    return recorder.jobs
