"""To the program the card is `hpu:0`, in every spelling. That is how Gaudi code chooses its fused kernels."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from hpex_hidet._runtime import card, sides
from hpex_hidet._runtime.sides import CARD, CARD_NAME, HOST
from hpex_hidet.gaudi import _callers, _cpython
from hpex_hidet.gaudi._alias import is_own_index, is_plain_cpu, names, true_index, true_type
from hpex_hidet.gaudi._patches.replacing import Function, assign_in_builtin_type, check, wrap_getter
from hpex_hidet.gaudi._sides.transfers import sees_one_cpu
from hpex_hidet.hpu._untraced import never_compiled

_GAUDI = torch.device("hpu", 0)
_true = {name: getattr(torch.device, name) for name in ("__eq__", "__hash__", "__str__", "__repr__", "__reduce__")}
_true_eq, _true_hash = _true["__eq__"], _true["__hash__"]
_true_new = _cpython.constructor_of(torch.device)


def is_card(device: torch.device) -> bool:
    """Of a real device. A tracer's CPU, which names no side, may be the card."""
    if sides.are_apart:
        return device is CARD or (device is not HOST and is_plain_cpu(device) and sees_one_cpu())
    return true_type(device) == "cuda" and (not card.is_open or true_index(device) in (None, true_index(card.device())))


def _is_one_card(device: torch.device) -> bool:
    """Whether it is what a tensor on the card has."""
    return device is CARD or (not sides.are_apart and true_index(device) is not None and is_card(device))


def _is_gaudis_name(device: torch.device) -> bool:
    return true_index(device) == 0 and true_type(device) in names


def _type(original: Function) -> Function:
    def getter(device: torch.device) -> str:
        if not (is_card(device) and (question := _callers.question(sys._getframe(1), "type"))):
            return CARD_NAME if device is CARD else original(device)
        if "hpu" not in question.compared_with:
            if "cuda" in question.compared_with and "cuda" in _callers.card_names:
                return "cuda"
            if "cpu" in question.compared_with and sides.are_apart and device is not CARD:  # it may be the host too
                return "cpu"
        return "hpu"

    return getter


def _index(original: Function) -> Function:
    def getter(device: torch.device) -> int | None:
        return 0 if _is_one_card(device) and _callers.question(sys._getframe(1), "index") else original(device)

    return getter


def _making_a_device(cls: type, *arguments: Any, **keywords: Any) -> torch.device:
    given = [*arguments, *keywords.values()]
    if given and (given[0] is CARD or given[0] is CARD_NAME):
        return CARD
    if len(given) == 1 and type(given[0]) is int and is_own_index(given[0]):
        asker = sys._getframe(1)
        if _callers.question(asker, "device"):
            return _GAUDI
        if sides.are_apart or not _callers.is_ours_or_torchs(asker):
            return card.device()
    device = _true_new(cls, arguments, keywords)
    if true_type(device) != "cpu":
        return device
    return given[0] if type(given[0]) is torch.device else device if true_index(device) is not None else HOST


def _are_equal(a: torch.device, b: object, name: str) -> Any:
    if a is b or type(b) is not torch.device:
        return a is b or NotImplemented
    if not _true_eq(a, b):
        return (_is_gaudis_name(a) and is_card(b)) or (_is_gaudis_name(b) and is_card(a))
    if not ((a is CARD and b is HOST) or (a is HOST and b is CARD)):
        return True
    asker = sys._getframe(2)  # torch and our ops let tensors of both sides meet, as no memory lies between them
    return _callers.is_ours_or_torchs(asker) and not _callers.question(asker, name)


def _equals(self: torch.device, other: object) -> Any:
    return _are_equal(self, other, "__eq__")


def _differs(self: torch.device, other: object) -> Any:
    return answer if (answer := _are_equal(self, other, "__ne__")) is NotImplemented else not answer


def _hash(self: torch.device) -> int:
    """Any GPU may become the card, and a hash must not change."""
    is_like_card = self is CARD or (true_type(self) == "cuda" and true_index(self) is not None)
    return _true_hash(_GAUDI if is_like_card else self)


def _text(name: str) -> Callable[[torch.device], str]:
    def text(self: torch.device) -> str:
        if _is_one_card(self) and _callers.question(sys._getframe(1), name):
            return _true[name](_GAUDI)
        return CARD_NAME if self is CARD and name == "__str__" else _true[name](self)

    return text


def _reduce(self: torch.device) -> Any:
    return _true["__reduce__"](_GAUDI if self is CARD else self)


def _itself(self: torch.device, memo: object = None) -> torch.device:
    return self


def install() -> None:
    check(_true_eq(_true_new(torch.device, ("hpu", 0), {}), _GAUDI), "a device can be made from C")
    methods: dict[str, Any] = {"__eq__": _equals, "__ne__": _differs, "__hash__": _hash, "__reduce__": _reduce}
    methods |= {
        "__str__": _text("__str__"),
        "__repr__": _text("__repr__"),
        "__copy__": _itself,
        "__deepcopy__": _itself,
    }
    for name, method in methods.items():
        assign_in_builtin_type(torch.device, name, never_compiled(method))
    wrap_getter(torch.device, "type", _type)
    wrap_getter(torch.device, "index", _index)
    # Last, as it cannot be undone.
    assign_in_builtin_type(torch.device, "__new__", staticmethod(never_compiled(_making_a_device)))
