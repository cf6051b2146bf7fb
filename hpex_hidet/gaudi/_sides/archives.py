"""The weights of a saved script or exported program return to their sides.

Their archives keep no metadata of a tensor, so an extra file names those that were on the card. Plain torch ignores it.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.jit._recursive import wrap_cpp_module

from hpex_hidet._runtime.sides import CARD
from hpex_hidet.gaudi._patches.replacing import Function, assign, patch_on_import, wrap
from hpex_hidet.gaudi._sides import marks

_NOTE = "on_hpu"


def _with_note(files: Mapping[str, Any] | None, tensors: Mapping[str, Any]) -> dict[str, Any]:
    names = "\n".join(name for name, tensor in tensors.items() if marks.is_on_card(tensor))
    return {**(files or {}), _NOTE: names} if names else dict(files or {})


def _follow_note(note: str, tensors: Mapping[str, Tensor]) -> None:
    for name in note.splitlines():
        marks.put(tensors[name], CARD)


def _weights_of_script(module: Any) -> dict[str, Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _saving_a_script(original: Function) -> Function:
    def wrapper(self: Any, *arguments: Any, _extra_files: Any = None, **keywords: Any) -> Any:
        files = _with_note(_extra_files, _weights_of_script(wrap_cpp_module(self)))
        return original(self, *arguments, _extra_files=files, **keywords)

    return wrapper


def _loading_a_script(original: Function) -> Function:
    def wrapper(f: Any, map_location: Any = None, _extra_files: Any = None, *arguments: Any, **keywords: Any) -> Any:
        files = {**(_extra_files or {}), _NOTE: b""}
        module = original(f, map_location, files, *arguments, **keywords)
        note = files.pop(_NOTE)
        if map_location is None:
            _follow_note(note.decode(), _weights_of_script(module))
        if _extra_files:
            _extra_files.update(files)
        return module

    return wrapper


def _saving_a_program(original: Function) -> Function:
    def wrapper(ep: Any, f: Any, *, extra_files: Any = None, **keywords: Any) -> None:
        weights = ep.state_dict | ep.constants if isinstance(ep, torch.export.ExportedProgram) else {}
        original(ep, f, extra_files=_with_note(extra_files, weights), **keywords)

    return wrapper


def _loading_a_program(original: Function) -> Function:
    def wrapper(f: Any, *, extra_files: Any = None, **keywords: Any) -> Any:
        files = {**(extra_files or {}), _NOTE: ""}
        program = original(f, extra_files=files, **keywords)
        _follow_note(files.pop(_NOTE), program.state_dict | program.constants)
        if extra_files:
            extra_files.update(files)
        return program

    return wrapper


def _patch_export(module: ModuleType) -> None:
    wrap(module, "save", _saving_a_program)
    wrap(module, "load", _loading_a_program)


def install() -> None:
    for name in ("save", "save_to_buffer"):
        assign(torch._C.ScriptModule, name, _saving_a_script(getattr(torch._C.ScriptModule, name)))
    wrap(torch.jit, "load", _loading_a_script)
    patch_on_import("torch.export", _patch_export)
