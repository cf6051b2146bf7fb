"""Notices when Python values that a graph or a kernel was made from have changed."""

from collections.abc import Callable, Collection
from itertools import chain
from operator import call, is_
from types import BuiltinFunctionType, EllipsisType, MethodType
from typing import Any

import torch

VALUES = {type(None), bool, int, float, complex, str, bytes, range, frozenset, EllipsisType}
VALUES |= {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
"""The types of which an equal object is as good as the same one."""


def is_same(old: Any, new: Any) -> bool:
    if old is new or (kind := type(old)) is not type(new):
        return old is new
    if kind is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if kind is float:
        return old.hex() == new.hex()  # which tells 0.0 from -0.0
    return (kind in VALUES or kind in (MethodType, BuiltinFunctionType)) and old == new


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return all(map(is_, old, new)) or all(map(is_same, old, new))


class Watch:
    """It is asked before every call, so it keeps flat lists, which are compared in C."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], object]] = []
        self._answers: list[object] = []
        self._empty: list[Collection[Any]] = []
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []

    def add(self, reader: Callable[[], object], answer: object) -> None:
        self._answers.append(answer)
        self._readers.append(reader)

    def add_items(self, container: Collection[Any]) -> None:
        if container:
            self._containers.append(container)
            self._lengths.append(len(container))
            self._items.extend(container)
        else:
            self._empty.append(container)

    def has_changed(self) -> bool:
        try:
            answers = list(map(call, self._readers))
        except Exception:  # it is gone, which running the code again will report
            return True
        if any(self._empty) or not _are_same(self._answers, answers):
            return True
        return bool(self._containers) and (
            list(map(len, self._containers)) != self._lengths
            or not _are_same(self._items, list(chain.from_iterable(self._containers)))
        )
