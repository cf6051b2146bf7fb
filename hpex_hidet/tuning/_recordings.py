"""A program's calls as a JSON file. It names no device, so it can be tuned or built for on another machine."""

import base64
import typing
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from _hpex_kernels.fast_math.schedule import Name as FunctionName
from _hpex_kernels.multi_tensor.rules import RULES
from _hpex_kernels.multi_tensor.schedule import MULTI_TENSOR as RULE_KERNEL
from _hpex_kernels.multi_tensor.schedule import problem_for
from _hpex_kernels.rope.schedule import Pairing
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._ops.ctc.validation import REDUCTIONS
from hpex_hidet._ops.moe.validation import ACTIVATIONS
from hpex_hidet._ops.op import definitions
from hpex_hidet._runtime import plans, results
from hpex_hidet._runtime.recording import Site
from hpex_hidet._runtime.results import UnreadableFile
from hpex_hidet.tuning._builtin import BuiltinSubject
from hpex_hidet.tuning._calls import MULTI_TENSOR, Call, Geometry, dtype_name, needs_values
from hpex_hidet.tuning._recorder import Job, Recorder, Wanted

_FORMAT, _VERSION = "hpex-hidet recording", 1
_RULE_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_DTYPES = {dtype_name(dtype): dtype for dtype in (*_RULE_DTYPES, *_INTEGERS)}
_WORDS = {*RULES, *REDUCTIONS, *ACTIVATIONS, *typing.get_args(Pairing), *typing.get_args(FunctionName)}
"""All the text that an argument can hold. No other gets from a file to a kernel's builder."""
_READ_BACK = "permute_segments", "permute_segments_backward"
"""The ops whose later kernels depend on what the host reads from their first."""


def _encoded(value: Any) -> Any:
    if isinstance(value, Geometry):
        values = value.values and base64.b64encode(value.values).decode()
        return {**value._asdict(), "dtype": dtype_name(value.dtype), "values": values}
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else value


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a count, got {value!r:.40}")
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if isinstance(value, str) and value not in _WORDS:
        raise ValueError(f"no op takes {value!r:.40}")
    if not isinstance(value, dict):
        return value
    if "shape" not in value:
        return _DTYPES[value["dtype"]]
    shape, strides = (tuple(map(_count, value[name])) for name in ("shape", "strides"))
    dtype, values = _DTYPES[value["dtype"]], value["values"] and base64.b64decode(value["values"])
    return Geometry(shape, strides, dtype, _count(value["offset"]), values)


def save(file: Path, jobs: Iterable[Job]) -> None:
    """Users' kernels are left out: they are code, which only their program has."""
    counts = {job.subject.call: job.calls for job in jobs if isinstance(job.subject, BuiltinSubject)}
    calls = [{**call._asdict(), "arguments": _encoded(call.arguments), "count": n} for call, n in counts.items()]
    results.write_document(file, _FORMAT, _VERSION, calls=calls)


def _rule_site(call: Call, place: torch.device) -> Site:
    """Found without tensors, which might not fit on the device."""
    (rule, dtypes, sizes, settings), device = call.arguments, plans.device_for(place)
    assert not isinstance(device, str)
    fits = len(dtypes) == len(RULES[rule].columns) and len([*map(float, settings)]) == len(RULES[rule].settings)
    if not (fits and sizes and set(dtypes) <= set(_RULE_DTYPES)):
        raise ValueError(f"the operands do not fit the rule {rule}")
    problem = problem_for(rule, tuple(map(dtype_name, dtypes)), len(sizes), device.target)
    return Site(RULE_KERNEL, problem, device, (len(sizes), sum(map(_count, sizes))))


def _sites(call: Call, place: torch.device) -> list[Site]:
    """Makes the call, with all of its op's checks, but compiles and launches nothing that it need not."""
    if call.op == MULTI_TENSOR:
        return [_rule_site(call, place)]
    if call.op not in definitions:
        raise ValueError(f"there is no op {call.op!r:.40}")
    for name, value in call.named().items():
        is_unset = isinstance(value, Geometry) and all(value.shape) and not value.values
        if is_unset and needs_values(call.op, name, value.dtype):
            raise ValueError(f"a tensor of {value.dtype} needs its values")
    sites: list[Site] = []
    with (
        plans.override(loader=None if call.op in _READ_BACK else lambda build, device: lambda tensors, scalars: None),
        plans.record(lambda site, origin: sites.append(site)),
    ):
        getattr(torch.ops.hpex_hidet, call.op)(*call.scratch_arguments(place, noise=None))
    return sites


def load(file: Path, place: torch.device, wanted: Wanted) -> list[Job]:
    """The jobs that the calls make on `place`. Raises `OSError` or `UnreadableFile`."""
    recorder, entries = Recorder(wanted), results.read_document(file, _FORMAT, _VERSION).get("calls")
    if not isinstance(entries, list):
        raise UnreadableFile("is damaged: it has no list of 'calls'")
    for number, entry in enumerate(entries):
        try:
            call = Call(entry["op"], _decoded(entry["arguments"]), entry["deterministic"])
            with deterministic_mode(call.deterministic):
                for site in _sites(call, place):
                    recorder.note(site, call, _count(entry["count"]))
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError, zlib.error) as error:
            raise UnreadableFile(f"is damaged, or too large for this device: in call {number}, {error!r}") from None
    return recorder.jobs
