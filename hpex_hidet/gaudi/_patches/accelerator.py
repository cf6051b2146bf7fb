"""To the program, the card is torch's accelerator: in `torch.accelerator`, `torch.Stream` and `torch.Event`."""

import sys
from typing import Any

import torch

from hpex_hidet import hpu
from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function, replace_constructor, wrap
from hpex_hidet.hpu._untraced import untraced

_TorchStream = torch.Stream
_TorchEvent = torch.Event

_SHARED_NAMES = (
    "device_count empty_cache is_available max_memory_allocated max_memory_reserved memory_allocated "
    "memory_reserved reset_accumulated_memory_stats reset_peak_memory_stats set_stream synchronize"
)


@untraced
class _CardStream(hpu.Stream, _TorchStream):  # type: ignore[misc, override]
    """Both kinds of stream at once, so that it mixes with either. On the CPU, torch's own has no events."""

    def __new__(cls, device: Any = None, *, priority: int = 0) -> Any:
        return cls._around(hpu.Stream(device, priority)._native)

    def __init__(self, device: Any = None, *, priority: int = 0) -> None:
        """`__new__` has done it all."""

    @classmethod
    def _around(cls, native: Any) -> Any:
        same = native if isinstance(native, _TorchStream) else _TorchStream("cpu")
        numbers = {name: getattr(same, name) for name in ("stream_id", "device_index", "device_type")}
        stream = _TorchStream.__new__(cls, **numbers)
        stream._native = native
        return stream


@untraced
class _CardEvent(hpu.Event, _TorchEvent):  # type: ignore[misc]
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return _TorchEvent.__new__(cls, "cpu")

    def __init__(
        self, device: Any = None, *, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise ValueError("interprocess must be False for an event of the card, got True")
        super().__init__(enable_timing)


def _taking_the_card(kind: Any, on_the_card: type) -> Function:
    def new(cls: type, *arguments: Any, **keywords: Any) -> Any:
        if cls is not kind or "stream_id" in keywords or len(arguments) > 2:
            return kind.__new__(cls, *arguments, **keywords)
        given = arguments[0] if arguments else keywords.pop("device", None)
        is_default = given is None and _callers.sees_a_gaudi(sys._getframe(2).f_globals)
        device = card.device() if is_default else real(given)
        return (on_the_card if card.is_open and device is card.device() else kind)(device, *arguments[1:], **keywords)

    return new


_ANSWERS: dict[str, Function] = {name: getattr(hpu, name) for name in _SHARED_NAMES.split()} | {
    "current_accelerator": lambda check_available=False: torch.device("hpu"),
    "current_device_idx": hpu.current_device,
    "current_device_index": hpu.current_device,
    "current_stream": lambda device=None: _CardStream._around(hpu.current_stream(device)._native),
    "get_memory_info": hpu.mem_get_info,
    "set_device_idx": hpu.set_device,
    "set_device_index": hpu.set_device,
}


def _answering(name: str) -> Function:
    def answering(original: Function) -> Function:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            asker = sys._getframe().f_back
            return (_ANSWERS[name] if asker and _callers.question(asker, name) else original)(*arguments, **keywords)

        return wrapper

    return answering


def _device_index(original: Function) -> Function:
    def wrapper(self: Any, device: int | None, /) -> None:
        original(self, card.device().index if real(device) is not device else device)

    return wrapper


def _get_device_module(original: Function) -> Function:
    def wrapper(device: Any = None) -> Any:
        is_the_card = device is None or (card.is_open and device is card.device())
        return hpu if is_the_card and _callers.sees_a_gaudi(sys._getframe(1).f_globals) else original(device)

    return wrapper


def install() -> None:
    wrap(torch, "get_device_module", _get_device_module)
    replace_constructor(torch, "Stream", _taking_the_card(_TorchStream, _CardStream))
    replace_constructor(torch, "Event", _taking_the_card(_TorchEvent, _CardEvent))
    for name in _ANSWERS:
        if hasattr(torch.accelerator, name):
            wrap(torch.accelerator, name, _answering(name))
    wrap(torch.accelerator.device_index, "__init__", _device_index)
