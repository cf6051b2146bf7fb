"""A module's `_extra_state`: the bytes of a pickled dict with Gaudi's keys, then our version and a checksum.

`pickle.loads` ignores what follows a pickle. A state with nothing there has the layout of version 1.
"""

import io
import struct
import zlib
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.delayed_scaling.schedule import AT_ONCE, AT_THE_INTERVAL, DUE, NOT_DUE, STEPS
from hpex_hidet._ops._core import checks
from hpex_hidet.experimental.transformer_engine import _pickles
from hpex_hidet.experimental.transformer_engine._arguments import check_flag
from hpex_hidet.experimental.transformer_engine._scaler import Measuring, Snapshot
from hpex_hidet.experimental.transformer_engine._state import FIELDS, Slots, State, entries_of
from hpex_hidet.experimental.transformer_engine.recipe import _LONGEST_HISTORY, Format
from hpex_hidet.hpu._arguments import check_int

VERSION = 1

_MARK, _TRAILER = b"hpex_fp8", struct.Struct("<8sII")
_MOST_BYTES = 64 << 20  # several times what the longest history takes
_LEAST_ROOM = 1024  # in steps; it is NVIDIA's default length of history
_LONGEST_NAME = 256


def _as_dict(snapshot: Snapshot, format: Format, name: str) -> dict[str, Any]:
    state, slots, measuring = snapshot.state.copied_to("cpu"), snapshot.slots, snapshot.measuring
    steps, due = int(state.progress[STEPS]), int(state.progress[DUE])
    tensors = {
        f"{field}_{entry}": state.field(field, slots.of(entry)) for entry in entries_of(format) for field in FIELDS
    }
    # No module's state depends on the process's, so Gaudi's keys for that have the values of a module on its own.
    return tensors | {
        **({"share": snapshot.share} if snapshot.share else {}),
        "update_amax_fwd": measuring.as_dict(),
        "update_amax_bwd": measuring.as_dict(),
        "global_fp8_buffer": {},
        "global_fp8_state": {
            "FP8_AUTOCAST_COUNTER": steps,
            "FP8_CURRENT_CONTEXT_ID": steps,
            "FP8_AUTOCAST_DEPTH": 0,
            "FP8_MANUAL_MEASUREMENT": measuring.is_on if measuring.is_manual else None,
            "buffer_delete_key_fwd": None,
            "buffer_delete_key_bwd": None,
        },
        "extra_fp8_variables": {
            "run_cnt": steps,
            "num_gemms": slots.backward,
            "fp8_max_fwd": format.value.max_fwd,
            "fp8_max_bwd": format.value.max_bwd,
            "fp8_checkpoint": True,
            "is_scale_update_required": due != NOT_DUE,
            "is_scale_update_immediate": due == AT_ONCE,
            "first_module": True,
            "name": name[:_LONGEST_NAME],
            "run_id_fwd": steps,
            "run_id_bwd": steps,
            "run_id_fwd_stack": [],
            "global_fp8_buffer_pos_fwd": 0,
            "global_fp8_buffer_pos_bwd": 0,
        },
    }


def _pickle_size(snapshot: Snapshot) -> int:
    """`torch.distributed.checkpoint` loads into the tensor of a new layer, which has yet to see a recipe."""
    step_bytes = 9 * snapshot.slots.total + 10  # a pickled float takes 9, and each entry's row up to 3
    return 4096 + max(snapshot.state.length, _LEAST_ROOM) * step_bytes


def encode(snapshot: Snapshot, name: str) -> Tensor:
    format = snapshot.format if snapshot.format and snapshot.state.progress[STEPS] else None
    format = format or (Format.HYBRID if snapshot.share else None)
    data = _pickles.padded(_pickles.dumps(format and _as_dict(snapshot, format, name)), _pickle_size(snapshot))
    data += _TRAILER.pack(_MARK, VERSION, zlib.crc32(data))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _without_trailer(data: bytes) -> bytes:
    if not data[-_TRAILER.size :].startswith(_MARK) or len(data) < _TRAILER.size:
        return data
    data, (_, version, checksum) = data[: -_TRAILER.size], _TRAILER.unpack(data[-_TRAILER.size :])
    if version != VERSION:
        raise ValueError(f"it has version {version}, and this release of hpex_hidet reads version {VERSION}")
    if checksum != zlib.crc32(data):
        raise ValueError("its checksum does not match")
    return data


def _contents(saved: object) -> Any:
    if saved is None:
        return None
    if isinstance(saved, io.BytesIO):
        return _pickles.safe_load(saved.getvalue())
    if not isinstance(saved, Tensor) or saved.dtype is not torch.uint8 or saved.dim() != 1:
        kind = (
            f"a {saved.dtype} tensor of shape {list(saved.shape)}"
            if isinstance(saved, Tensor)
            else type(saved).__name__
        )
        raise TypeError(f"it must be a vector of uint8, a BytesIO or None, got {kind}")
    if len(saved) > _MOST_BYTES:
        raise ValueError(f"it may have at most {_MOST_BYTES} bytes, got {len(saved)}")
    return _pickles.loads(_without_trailer(saved.cpu().numpy().tobytes()))


def _checked_field(contents: dict[str, Any], field: str, entry: str, like: Tensor, length: int) -> Tensor:
    checks.is_tensor(key := f"{field}_{entry}", value := contents[key])
    checks.has_dtype(key, value, checks.FLOATS if like.is_floating_point() else (torch.int32, torch.int64))
    checks.has_shape(key, value.view(1) if value.dim() == 0 else value, like.shape)
    if field == "amax_history_index":
        check_int(key, value.item(), 0, length - 1)
    elif field == "amax_history":
        if value.signbit().any():
            raise ValueError(f"{key} must not be negative")
    elif not all(((each > 0) & each.isfinite()).all() for each in (value.float(), 1 / value.float())):
        raise ValueError(f"{key} and its inverse must be positive and finite, got {value.tolist()}")
    return value


def _from_dict(contents: dict[str, Any], slots: Slots) -> Snapshot:
    variables, measured = contents["extra_fp8_variables"], contents["update_amax_fwd"]
    is_hybrid, is_e5m2 = "scale_hybrid" in contents, variables["fp8_max_fwd"] == Format.E5M2.value.max_fwd
    format = Format.HYBRID if is_hybrid else Format.E5M2 if is_e5m2 else Format.E4M3
    check_int("the length of amax_history_fwd", length := len(contents["amax_history_fwd"]), 1, _LONGEST_HISTORY)
    state = State.initial(slots.total, length)
    for entry in entries_of(format):
        for field in FIELDS:
            like = state.field(field, slots.of(entry))
            state.set_field(field, slots.of(entry), _checked_field(contents, field, entry, like, length))
    if not is_hybrid:  # that entry measures in any format, so that the recipe can change to HYBRID
        for tensor in (state.history, state.newest):
            tensor[slots.of("hybrid")] = tensor[slots.of("fwd")]

    measuring = Measuring(measured["manual"], measured["fwd_enabled"])
    is_required = variables["is_scale_update_required"]
    is_immediate = variables.get("is_scale_update_immediate", measuring.is_manual)
    for flag in (*measuring, is_required, is_immediate):
        check_flag("each flag", flag)
    check_int("run_cnt", variables["run_cnt"], 0, 2**62)
    state.progress[STEPS] = variables["run_cnt"]
    state.progress[DUE] = NOT_DUE if not is_required else AT_ONCE if is_immediate else AT_THE_INTERVAL
    if (share := contents.get("share")) is None:
        return Snapshot(state, slots, format, measuring)
    rank, ranks = map(int, share)
    return Snapshot(state, slots, format if variables["run_cnt"] else None, measuring, (rank, ranks))


def decode(saved: object, slots: Slots, key: str = "_extra_state") -> Snapshot:
    try:
        if (contents := _contents(saved)) is None:
            return Snapshot(State.initial(slots.total, 1), slots, None, Measuring())
        if not isinstance(contents, dict):
            raise TypeError(f"it must hold a dict, got {type(contents).__name__}")
        return _from_dict(contents, slots)
    except Exception as error:  # unpickling damaged bytes can raise anything
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise ValueError(f"{key} is not an FP8 state that this module can load: {reason}") from error
