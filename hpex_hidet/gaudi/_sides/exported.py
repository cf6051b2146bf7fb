"""The sides under `torch.export` without dynamo, and under `make_fx`, which run the program on fake tensors.

A fake's side is noted on its storage, so that the program takes its usual branches, and its transfers become copies.
"""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._alias import real, side_named
from hpex_hidet.gaudi._in_flight import tensors_in
from hpex_hidet.gaudi._patches.replacing import Function, assign, patch_on_import
from hpex_hidet.gaudi._sides import marks


def _notes(tensor: Tensor) -> dict[str, Any]:
    with torch._C.DisableTorchFunction():
        return vars(tensor.untyped_storage()) if type(tensor) is FakeTensor and torch._C._has_storage(tensor) else {}


def _side_of(tensor: Tensor) -> torch.device:
    return _notes(tensor).get("side", HOST) if type(tensor) is FakeTensor else marks.side_of(tensor)


def _destination(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.device | None:
    """The side that a call names."""
    target = arguments[1] if name in ("to", "type_as") and len(arguments) > 1 else keywords.get("device")
    return HOST if name == "cpu" else _side_of(target) if isinstance(target, Tensor) else side_named(real(target))


class _Following(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        operands = list(tensors_in((arguments, keywords)))
        side = _destination(getattr(function, "__name__", ""), arguments, keywords)
        result = function(*arguments, **keywords)
        if side and operands and result is operands[0] and _side_of(result) is not side:
            result = result.clone()
        is_any_on_card = any(_side_of(operand) is CARD for operand in operands)
        for tensor in tensors_in(result):
            if not any(_notes(tensor) is _notes(operand) for operand in operands):
                _notes(tensor).setdefault("side", side or (CARD if is_any_on_card else HOST))
        return result


def _faking(original: Function) -> Function:
    def wrapper(self: FakeTensorMode, tensor: Tensor, **keywords: Any) -> Tensor:
        fake = original(self, tensor, **keywords)
        _notes(fake)["side"] = _side_of(tensor)
        return fake

    return wrapper


def _device(original: Function) -> Function:
    def getter(self: FakeTensor) -> torch.device:
        truth, asker = original(self), str(sys._getframe(1).f_globals.get("__name__"))
        return truth if asker.startswith("torch.") or truth.type != "cpu" else _side_of(self)

    return getter


def _exporting(original: Function) -> Function:
    from unittest import mock  # not at the top, where it would slow every `import torch`

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with (
            mock.patch.object(FakeTensorMode, "from_tensor", _faking(FakeTensorMode.from_tensor)),
            mock.patch.object(FakeTensor, "device", property(_device(vars(FakeTensor)["device"].fget))),
            _Following(),
        ):
            return original(*arguments, **keywords)

    return wrapper


def _making_fx(original: Function) -> Function:
    """The compilers use it too, on graphs whose transfers are copies already."""

    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_programs = _callers.sees_a_gaudi(sys._getframe(2).f_globals) and self.tracing_mode != "real"
        return (_exporting(original) if is_programs else original)(self, *arguments, **keywords)

    return wrapper


def _patch_make_fx(module: ModuleType) -> None:
    assign(module._MakefxTracer, "trace", _making_fx(module._MakefxTracer.trace))


def _patch_export(module: ModuleType) -> None:
    assign(module, "_non_strict_export", _exporting(module._non_strict_export))


def install() -> None:
    patch_on_import("torch.export._trace", _patch_export)
    patch_on_import("torch.fx.experimental.proxy_tensor", _patch_make_fx)
