"""The sides under `torch.export` without dynamo, and under `make_fx`, which run the program on fake tensors.

A fake's side is noted on its storage, so that the program takes its usual branches, and the graph records each move.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._alias import real, side_named
from hpex_hidet.gaudi._in_flight import tensors_in
from hpex_hidet.gaudi._patches.replacing import Function, assign, patch_on_import
from hpex_hidet.gaudi._sides import marks, transfers


def _notes(tensor: Tensor) -> dict[str, Any]:
    with torch._C.DisableTorchFunction():
        return vars(tensor.untyped_storage()) if type(tensor) is FakeTensor and torch._C._has_storage(tensor) else {}


def _side_of(tensor: Tensor) -> torch.device:
    return _notes(tensor).get("side", HOST) if type(tensor) is FakeTensor else marks.side_of(tensor)


def _destination(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.device | None:
    """The side that a call names."""
    if arguments and transfers.is_made_beside(name) and keywords.get("device") is None:
        return _side_of(arguments[0])
    target = arguments[1] if name in ("to", "type_as") and len(arguments) > 1 else keywords.get("device")
    return HOST if name == "cpu" else _side_of(target) if isinstance(target, Tensor) else side_named(real(target))


def _sent(tensor: Tensor, source: torch.device, side: torch.device) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():  # a backward pass may be traced too
        tensor = torch.ops.aten.alias.default(tensor)
        tensor.register_hook(partial(transfers.recorded_on, source, Tensor.to))
    return transfers.recorded_on(side, Tensor.to, tensor)


def _call(function: Any, arguments: Any, keywords: Any, usual: torch.device) -> tuple[torch.device | None, Any]:
    """The side that the call names, and its result. `usual` is the side that its operands would give it."""
    if isinstance(function, OpOverload):
        return transfers.side_recorded(arguments, keywords), function(*arguments, **keywords)
    side = _destination(name := getattr(function, "__name__", ""), arguments, keywords)
    if side and name in ("to", "type_as", "cpu"):
        source, result = _side_of(arguments[0]), function(*arguments, **keywords)
        return side, result if source is side else _sent(result, source, side)
    if side and (side is CARD or usual is CARD) and "out" not in keywords:
        return side, transfers.recorded_on(side, function, *arguments, **keywords)
    return side, function(*arguments, **keywords)


class _Following(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        operands = list(tensors_in((arguments, keywords)))
        usual = CARD if any(_side_of(operand) is CARD for operand in operands) else HOST
        side, result = _call(function, arguments, keywords, usual)
        for tensor in tensors_in(result):
            if not any(_notes(tensor) is _notes(operand) for operand in operands):
                _notes(tensor).setdefault("side", side or usual)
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
    for operator in (torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout, torch.ops.aten._to_copy.default):
        assign(operator, "_op", transfers.Replaying(operator._op))
    patch_on_import("torch.export._trace", _patch_export)
    patch_on_import("torch.fx.experimental.proxy_tensor", _patch_make_fx)
