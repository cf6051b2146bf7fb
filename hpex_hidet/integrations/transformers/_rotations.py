"""Rotary embeddings, which are functions that an attention module calls.

Attention's `forward` changes from release to release, so ours is the installed one, which finds ours under their names.
"""

import functools
import inspect
from collections.abc import Callable
from functools import partial
from itertools import product
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpex_hidet._ops.rope import reference, rotate_op
from hpex_hidet.integrations.transformers import _probing
from hpex_hidet.integrations.transformers._modules import Finding, Replacement, is_plain
from hpex_hidet.integrations.transformers._race import Race, rows_kind, run
from hpex_hidet.integrations.transformers._rebind import globals_of, with_globals

_HEADS = 3


def _first_half(table: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2]


_TABLES: dict[str, Callable[[Tensor], Tensor]] = {
    "as it is": lambda table: table,
    "twice": lambda table: torch.cat([table, table], -1),
    "each twice": lambda table: table.repeat_interleave(2, -1),
    "half twice": lambda table: torch.cat([_first_half(table)] * 2, -1),
    "half each twice": lambda table: _first_half(table).repeat_interleave(2, -1),
}
"""From a model's table to one with an entry for each channel that turns."""
_HALF_WIDTH = "twice", "each twice"


class _Style(NamedTuple):
    pairing: Any
    table: str
    regroups: bool
    """Whether the even channels are first put before the odd ones, as in DeepSeek."""
    is_partial: bool = False
    """Whether it takes tables that are too narrow for the head, and leaves the other channels as they are."""
    promotes: bool = True


def _turned(rotate: Callable[..., Tensor], style: _Style, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, cos.dtype) if style.promotes else x.dtype
    part = x if (width := cos.shape[-1]) == x.shape[-1] else x[..., :width]
    if style.regroups:
        part = part.unflatten(-1, (width // 2, 2)).mT.flatten(-2)
    y = rotate(part, cos, sin, None, style.pairing, False, dtype)
    return y if width == x.shape[-1] else torch.cat([y, x[..., width:]], -1)


def _tables(style: _Style, cos: Tensor, sin: Tensor, heads_axis: int) -> tuple[Tensor, Tensor]:
    cos, sin = _TABLES[style.table](cos), _TABLES[style.table](sin)
    if heads_axis == 1 and cos.shape[0] == 1:  # one row of positions broadcasts as it is
        return cos, sin
    return cos.unsqueeze(heads_axis), sin.unsqueeze(heads_axis)


class _Function(NamedTuple):
    stock: Callable[..., Any]
    arity: int
    """Of the tensors that it turns: queries and keys, or one at a time."""
    heads_axis: int

    def probe(self, style: _Style, head: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Its arguments, with tables for 16 channels."""
        shape, width = [2, 5, head], 8 if style.table in _HALF_WIDTH else 16
        shape.insert(self.heads_axis, _HEADS)
        tensors = [_probing.numbers(*shape, seed=seed).to(dtype) for seed in range(self.arity)]
        return [*tensors, *(_probing.numbers(2, 5, width, seed=seed) for seed in (2, 3))]

    def found(self, *arguments: Tensor) -> list[Any]:
        result = _probing.outcome(self.stock, *arguments)
        return list(result) if isinstance(result, tuple) and len(result) == self.arity else [result] * self.arity

    def expected(self, style: _Style, *arguments: Tensor) -> list[Tensor]:
        tables = _tables(style, arguments[-2], arguments[-1], self.heads_axis)
        return [_turned(reference.rotate, style, x, *tables) for x in arguments[:-2]]

    def computes(self, style: _Style, head: int) -> bool:
        arguments = self.probe(style, head)
        own, ours = partial(self.found, *arguments), partial(self.expected, style, *arguments)
        return all(map(_probing.agree, own(), ours())) and _probing.have_equal_gradients(own, ours, arguments)

    def keeps_dtypes_of(self, style: _Style) -> bool:
        arguments = self.probe(style, 16, torch.bfloat16)
        pairs = zip(self.found(*arguments), self.expected(style, *arguments), strict=True)
        return all(getattr(found, "dtype", None) is expected.dtype for found, expected in pairs)


def _style_of(function: _Function) -> _Style | None:
    styles = (_Style(*choice) for choice in product(("halves", "neighbours"), _TABLES, (False, True)))
    if not (style := next((style for style in styles if function.computes(style, 16)), None)):
        return None
    style = style._replace(is_partial=function.computes(style, 24))
    return next(filter(function.keeps_dtypes_of, (style, style._replace(promotes=False))), None)


class _Call(NamedTuple):
    function: _Function
    style: _Style
    cos: Tensor
    sin: Tensor
    keywords: dict[str, Any]


def _ours(call: _Call, *tensors: Tensor) -> Any:
    tables = _tables(call.style, call.cos, call.sin, call.keywords.get("unsqueeze_dim", call.function.heads_axis))
    results = tuple([_turned(rotate_op, call.style, x, *tables) for x in tensors])
    return results[0] if len(results) == 1 else results


def _stock(call: _Call, *tensors: Tensor) -> Any:
    return call.function.stock(*tensors, call.cos, call.sin, **call.keywords)


_ROPE = Race("rope", _ours, _stock, lambda call, *tensors: (rows_kind(tensors[0]),))


def _is_like_the_probe(style: _Style, tensors: Any, cos: Tensor, sin: Tensor) -> bool:
    if not all(map(is_plain, (*tensors, cos, sin))) or cos.dim() != 3 or cos.shape != sin.shape:
        return False
    width = cos.shape[-1] * (2 if style.table in _HALF_WIDTH else 1)
    fits = all(x.dim() == 4 and (x.shape[-1] == width or (style.is_partial and x.shape[-1] > width)) for x in tensors)
    return fits and width > 0 and width % 2 == 0 and all(cos.shape[0] in (1, x.shape[0]) for x in tensors)


@functools.cache
def _rotator(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    inner = stock.forward if isinstance(stock, nn.Module) else stock  # transformers' mark for hub kernels makes it one
    if not isinstance(inner, FunctionType | MethodType):
        return None
    names, parameters = _probing.required_parameters(inner), inspect.signature(inner).parameters
    if len(names) not in (3, 4) or "cos" not in names[-2] or "sin" not in names[-1]:
        return None
    heads_axis = parameters["unsqueeze_dim"].default if "unsqueeze_dim" in parameters else 1
    function = _Function(stock, len(names) - 2, heads_axis)
    with _probing.undisturbed():
        style = _style_of(function) if heads_axis in (1, 2) else None
    if style is None:
        return None

    def rotate(*arguments: Any, **keywords: Any) -> Any:
        is_usual = len(arguments) == function.arity + 2 and all(name == "unsqueeze_dim" for name in keywords)
        if not (is_usual and _is_like_the_probe(style, arguments[:-2], *arguments[-2:])):
            return stock(*arguments, **keywords)
        return run(_ROPE, _Call(function, style, arguments[-2], arguments[-1], keywords), *arguments[:-2])

    return rotate


@functools.cache
def _examine(forward: Callable[..., Any]) -> Finding:
    functions = {
        name: value for name, value in globals_of(forward).items() if callable(value) and not isinstance(value, type)
    }
    functions = {name: function for name, function in functions.items() if "rot" in name or "rope" in name}
    ours = {name: rotator for name, function in functions.items() if (rotator := _rotator(function))}
    if ours and (copy := with_globals(forward, ours)):
        return Replacement("rope", {"forward": copy})
    return f"its {min(functions)} is no rotation that we know" if functions else None


def examine(module: nn.Module) -> Finding:
    return _examine(type(module).forward)
