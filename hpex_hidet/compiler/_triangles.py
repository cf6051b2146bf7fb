"""Proves that a mask which the graph builds is causal, so that attention can skip half its tiles and read no mask.

A buffer is never proved, as its values may change after the graph has been compiled.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from hpex_hidet.compiler import _nodes as nodes

_FILLS = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
_COMPARISONS = {name: getattr(operator, name) for name in nodes.COMPARISONS.split()}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **_COMPARISONS,
    "rsub": lambda input, other: other - input,
    "neg": operator.neg,
    "logical_not": operator.not_,
    "logical_and": lambda input, other: bool(input and other),
    "logical_or": lambda input, other: bool(input or other),
    "masked_fill": lambda input, mask, value: value if mask else input,
    "where": lambda condition, input, other: input if condition else other,
}
_OTHERS = "getitem", "tril", "triu", "cast", "contiguous", "expand"
_ORDER = "condition", "input", "mask", "other", "value"


class Triangles(NamedTuple):
    """The one value where a query may look, which is up to the diagonal, and the one beyond."""

    seen: float
    unseen: float


def _static(number: Any) -> Any:
    """None unless it is the same in every call."""
    if nodes.is_tensor(number):
        return nodes.number(number)
    return known if isinstance(known := nodes.static(nodes.value(number)), (int, float)) else None


def _same_plane(a: Node, b: Node) -> bool:
    first, second = (nodes.value(node).shape[-2:] for node in (a, b))
    return len(first) == 2 and nodes.hints(first) == nodes.hints(second) and first == second


def _long_axes(node: Node) -> list[int]:
    return [axis for axis in range(-nodes.value(node).dim(), 0) if nodes.hint(nodes.value(node).shape[axis]) != 1]


def _line(node: Any) -> tuple[float, float, float] | None:
    """If an integer tensor is `a * query + b * key + c`, those three."""
    if (constant := _static(node)) is not None:
        return 0, 0, constant
    if not nodes.is_tensor(node) or nodes.value(node).dtype is not torch.int64 or nodes.is_written(node):
        return None
    call = nodes.read(node)
    if call.name == "arange":
        *start, _ = call.arguments["rest"] or [None]
        is_plain = len(start) < 2 and not call.arguments["named"].keys() & {"start", "end", "step"}
        return (0, 1, first) if is_plain and (first := _static(start[0]) if start else 0) is not None else None
    if call.name in ("add", "sub"):
        return _combined(call.input, call.arguments["other"], 1 if call.name == "add" else -1)
    if nodes.is_reshape(node) and (line := _line(call.input)) and len(_long_axes(call.input)) == 1:
        slope, axes = line[0] if _long_axes(call.input) == [-2] else line[1], _long_axes(node)
        return (slope, 0, line[2]) if axes == [-2] else (0, slope, line[2]) if axes == [-1] else None
    return None


def _combined(left: Any, right: Any, sign: int) -> tuple[float, float, float] | None:
    """`left + sign * right`"""
    lines = []
    for term in left, right:
        if not (line := _line(term)):
            return None
        axes = _long_axes(term) if nodes.is_tensor(term) else []
        # An axis of one element stays where it is as it broadcasts.
        lines.append((line[0] * (-2 in axes), line[1] * (-1 in axes), line[2]))
    a, b, c = (first + sign * second for first, second in zip(*lines, strict=True))
    return a, b, c


def _compared(call: nodes.Call) -> Triangles | None:
    line = _combined(call.input, call.arguments["other"], -1)
    if not line or line[0] != -line[1] or not line[0] or call.name in ("eq", "ne"):
        return None
    diagonal, far_below, next_above, far_above = (
        _COMPARISONS[call.name](line[0] * lead + line[2], 0) for lead in (0, math.inf, -1, -math.inf)
    )
    return Triangles(diagonal, next_above) if (diagonal, next_above) == (far_below, far_above) else None


def _writes_before(node: Node) -> int:
    count = 0
    while nodes.is_tensor(node) and nodes.is_tensor(source := (call := nodes.read(node)).input):
        if nodes.storage(source) != nodes.storage(node):
            break
        count, node = count + call.in_place, source
    return count


def _rounded(found: Triangles, dtype: torch.dtype) -> Triangles | None:
    if dtype is torch.bool:
        return Triangles(*map(bool, found))
    if not dtype.is_floating_point:
        return found if set(found) <= {0, 1} else None
    return Triangles(*(math.copysign(math.inf, one) if abs(one) > torch.finfo(dtype).max else one for one in found))


def _keeps_corner(call: nodes.Call) -> bool:
    """Whether an index only cuts the ends off axes."""
    (index,) = call.arguments["rest"]
    parts = index if isinstance(index, tuple) else (index,)
    cuts = [part for part in parts if part is not Ellipsis]
    return all(isinstance(part, slice) and part.start in (None, 0) and part.step in (None, 1) for part in cuts)


def _of_call(node: Node, call: nodes.Call) -> Triangles | None:
    name, given, in_place = call
    if name in _FILLS or "fill_value" in given:
        fill = _FILLS[name] if name in _FILLS else _static(given["fill_value"])
        return None if fill is None else Triangles(fill, fill)
    if name in _COMPARISONS and (compared := _compared(call)):
        return compared
    is_bitwise = name.startswith("logical") and nodes.value(node).dtype is not torch.bool
    if is_bitwise or not (name in _ELEMENTWISE or name in _OTHERS or nodes.is_reshape(node)):
        return None
    operands, known = [given[key] for key in _ORDER if key in given], []
    for operand in operands:
        if not (found := _triangles(operand, is_overwritten=in_place and operand is call.input)):
            return None
        known.append(found)
    if name == "getitem" and _keeps_corner(call):
        return known[0]
    if any(
        one.seen != one.unseen and not _same_plane(source, node) for one, source in zip(known, operands, strict=True)
    ):
        return None
    if name in _ELEMENTWISE:
        return Triangles(*(_ELEMENTWISE[name](*values) for values in zip(*known, strict=True)))
    if name == "tril" and _static(given["diagonal"]) == 0:
        return Triangles(known[0].seen, 0)
    if name == "triu" and _static(given["diagonal"]) == 1:
        return Triangles(0, known[0].unseen)
    return known[0] if name in ("cast", "contiguous", "expand") or nodes.is_reshape(node) else None


def _triangles(node: Any, is_overwritten: bool = False) -> Triangles | None:
    if (constant := _static(node)) is not None:
        return Triangles(constant, constant)
    if not nodes.is_tensor(node) or not (call := nodes.read(node)).name:
        return None
    if not is_overwritten and nodes.writes(node) != _writes_before(node):  # something else changes it
        return None
    found = _of_call(node, call)
    return found and _rounded(found, nodes.value(node).dtype)


def triangles(mask: Node, queries: Any, keys: Any) -> Triangles | None:
    """None if they are not known."""
    plane = nodes.value(mask).shape[-2:]
    found = _triangles(mask) if nodes.hints(plane) == nodes.hints((queries, keys)) else None
    return found if found and not nodes.value(mask).requires_grad else None


def uniform(node: Any) -> float | None:
    """The value of a tensor that is the same everywhere."""
    found = _triangles(node) if nodes.is_tensor(node) else None
    return found.seen if found and found.seen == found.unseen and not nodes.value(node).requires_grad else None
