"""What a kernel can do with tiles."""

import ast
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from hidet import lang
from hidet.ir.expr import Expr

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place, Use
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import format_of
from hpex_hidet.script._intrinsics import INTRINSICS
from hpex_hidet.script._loops import NeedsTeam
from hpex_hidet.script._tiles import cpu, cuda, vocabulary
from hpex_hidet.script._tiles.machine import Machine
from hpex_hidet.script._tiles.tile import (
    FIRST,
    FLOAT,
    TENSORS,
    Converted,
    Counting,
    Formula,
    Held,
    Product,
    Shape,
    Tile,
    broadcast,
    stand_in,
)
from hpex_hidet.script._tiles.windows import Cut, window
from hpex_hidet.script._views import View, _flat

_ON_EACH_ELEMENT = abs, round, sum, min, max, bool, int, float
_MODULES_ON_EACH_ELEMENT = "math", "hpex_hidet.script._random"
_BASES = {math.exp: math.e, math.exp2: 2.0}
_MOST_LAZY_LEAVES = 16  # as each step of a hash, such as `h ^ h >> 7`, doubles them


def _machine(builder: Builder) -> Machine:
    builder.require_worker("a tile")
    if builder.place not in (Place.WORKER, Place.TEAM):
        raise Mistake(f"a tile belongs to a whole worker of parallel(...), so it cannot be used {builder.place.value}")
    if builder.target.is_cpu:
        return cpu.Cpu(builder)
    if builder.place is Place.WORKER:
        raise NeedsTeam(cuda.USUAL_THREADS)
    return cuda.Gpu(builder)


def has_tile(value: Any) -> bool:
    return any(map(has_tile, value)) if type(value) is tuple else isinstance(value, Tile)


def _formula(builder: Builder, function: Callable[..., Any], *operands: Any, shape: Shape | None = None) -> Tile:
    machine, shape = _machine(builder), shape or broadcast(*(each for each in operands if isinstance(each, Tile)))
    operands = tuple(
        machine.readable(each) if isinstance(each, Tile) else builder.settled("operand", each) for each in operands
    )
    with builder.block():  # a trial, which also finds mistakes while this is the line being read
        kind = values.kind(function(*(stand_in(each) if isinstance(each, Tile) else each for each in operands)))
    if kind is values.Vector:
        raise Mistake("a vector does not mix with tiles; `x[None, j : j + 64]` is a tile of one row")
    return Formula(shape, format_of(kind), function, operands)


def _full(builder: Builder, rows: Any, columns: Any, value: Any) -> Tile:
    if isinstance(value, Tile):
        raise Mistake(f"value must be a number, got {value.description}")
    shape = values.constant_integer("a tile's rows", rows), values.constant_integer("a tile's columns", columns)
    return _formula(builder, lambda number: number, value, shape=shape)


def _zeros(builder: Builder, *shape: Any) -> Tile:
    if len(shape) != 2:
        raise Mistake("zeros takes a tile's rows and columns, as in zeros(64, 1)")
    return _full(builder, shape[0], shape[1], 0.0)


def _arange(builder: Builder, count: Any) -> Tile:
    _machine(builder)
    return Counting((1, values.constant_integer("the count of arange", count)), format_of(int))


def _where(builder: Builder, condition: Any, then: Any, otherwise: Any) -> Any:
    def choose(test: Any, a: Any, b: Any) -> Expr:
        return values.select(values.convert(bool, test), a, b)

    operands = condition, then, otherwise
    return _formula(builder, choose, *operands) if has_tile(operands) else choose(*operands)


INTRINSICS |= {vocabulary.zeros: _zeros, vocabulary.full: _full, vocabulary.arange: _arange, vocabulary.where: _where}


def _product(builder: Builder, left: Any, right: Any) -> Product:
    for operand in left, right:
        if not isinstance(operand, Tile) or operand.format.kind is not float:
            raise Mistake(
                f"`@` takes tiles of floats, such as x[i : i + 64, p : p + 32], got {values.describe(operand)}"
            )
    if left.shape[1] != right.shape[0]:
        raise Mistake(
            "`@` needs as many columns on its left as rows on its right, got {} x {} and {} x {}".format(
                *left.shape, *right.shape
            )
        )
    left, right = (_machine(builder).held(each) if isinstance(each, Product) else each for each in (left, right))
    return Product((left.shape[0], right.shape[1]), FLOAT, left, right)


def operate(builder: Builder, op: type, a: Any, b: Any) -> Any:
    if op is ast.MatMult:
        return _product(builder, a, b)
    if op in (ast.Is, ast.IsNot):
        return values.binary(op, a, b)
    for product, other in ((b, a), (a, b)) if op is ast.Add else ():
        can_add = isinstance(product, Product) and product.addend is None and isinstance(other, Tile)
        if can_add and broadcast(a, b) == product.shape:
            is_broadcast = other.shape != product.shape  # which another product could not be written as
            return dataclasses.replace(product, addend=_machine(builder).readable(other) if is_broadcast else other)
    if not isinstance(b, Tile):  # a divisor that is one number is no padding, so a zero is a mistake
        builder.check_operands(op, a.format.kind(1), b := builder.settled("operand", b))
    return _formula(builder, functools.partial(values.binary, op), a, b)


def unary(builder: Builder, op: type, tile: Tile) -> Tile:
    if op is ast.Not:
        raise Mistake("`not` takes one condition; `~` inverts a tile of bools")
    is_mask = op is ast.Invert and tile.format.kind is bool
    return _formula(builder, values.negation if is_mask else functools.partial(values.unary, op), tile)


def _reduce(name: str, builder: Builder, tile: Tile, axis: Any = None, **others: Any) -> Any:
    if others:
        raise Mistake(f"a tile's {name} takes only an axis, which it keeps with size 1, got {', '.join(others)}")
    if axis is None:
        total = _reduce(name, builder, _reduce(name, builder, tile, 1), 0)
        return builder.declare(name, total.at(builder, FIRST))
    if not isinstance(axis, int) or not -2 <= axis < 2:
        raise Mistake(f"axis must be 0, 1 or left out, got {values.describe(axis)}")
    if tile.shape[axis] == 1:
        return unary(builder, ast.UAdd, tile)
    machine = _machine(builder)
    return machine.reduce(name, machine.readable(tile), axis % 2)


def _converted(builder: Builder, tile: Tile, dtype: Any) -> Tile:
    form = format_of(dtype)
    return tile if form is tile.format else Converted(tile.shape, form, _machine(builder).readable(tile))


def _on_each_element(builder: Builder, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Tile:
    """The tiles may be inside tuples, as in `rand(seed, (rows, columns))`."""
    arguments = builder.settled("operand", arguments)

    def filled(value: Any, elements: Iterator[Any]) -> Any:
        if type(value) is tuple:
            return tuple(filled(item, elements) for item in value)
        return next(elements) if isinstance(value, Tile) else value

    found = [item for item in _flat(arguments) if isinstance(item, Tile)]
    tile = _formula(builder, lambda *elements: function(*filled(arguments, iter(elements))), *found)
    reads_seed = any(isinstance(item, View) for item in arguments)  # which a later statement could change
    return _machine(builder).held(tile) if reads_seed else tile


def call(builder: Builder, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """One of `INTRINSICS`, with a tile among its arguments."""
    if function in (sum, min, max) and len(arguments) == 1 and isinstance(arguments[0], Tile):
        raise Mistake(f"write tile.{function.__name__}(axis), or leave the axis out for one number")
    if function in (any, all, len, math.prod) and isinstance(arguments[0], Tile):
        raise Mistake(f"{function.__name__} does not take a tile, which has sum, max, min and shape")
    if function is lang.cast:
        return _converted(builder, *arguments, **keywords)
    if function is pow:
        return operate(builder, ast.Pow, *arguments, **keywords)
    if function in _BASES and builder.target.is_cpu and len(arguments) == 1:
        return _formula(builder, functools.partial(cpu.exponential, _BASES[function]), *arguments)
    if function in _ON_EACH_ELEMENT or getattr(function, "__module__", None) in _MODULES_ON_EACH_ELEMENT:
        keywords = {name: builder.settled(name, value) for name, value in keywords.items()}
        return _on_each_element(builder, functools.partial(INTRINSICS[function], builder, **keywords), arguments)
    return INTRINSICS[function](builder, *arguments, **keywords)


@dataclass(eq=False)
class Method:
    run: Callable[..., Any]
    description = "a tile's method, which needs its brackets"


def attribute(builder: Builder, tile: Tile, name: str) -> Any:
    if name == "T":
        return _machine(builder).transposed(tile)
    known = {"shape": tile.shape, "ndim": 2, "dtype": getattr(torch, tile.format.name)}
    known |= {each: Method(functools.partial(_reduce, each, builder, tile)) for each in ("sum", "max", "min")}
    known["to"] = Method(functools.partial(_converted, builder, tile))
    if name not in known:
        raise Mistake(f"a tile has T, {', '.join(known)}, but no {name}; the functions of `math` work on it")
    return known[name]


def load(builder: Builder, view: View, cut: Cut) -> Tile:
    _machine(builder)
    return window(builder, view, cut, Use.READ)


def store(builder: Builder, view: View, cut: Cut, value: Any) -> None:
    machine, target = _machine(builder), window(builder, view, cut, Use.WRITE)
    tile = value if isinstance(value, Tile) else _full(builder, 1, 1, value)
    if any(size not in (1, room) for size, room in zip(tile.shape, target.shape, strict=True)):
        raise Mistake("this part of {} is {} x {}, got {}".format(view.name, *target.shape, tile.description))
    if tile.format.kind is float and view.format.kind is not float:
        raise Mistake(f"{view.name} holds {view.format.name}, and would cut these floats short; convert them first")
    machine.store(target, tile)


def settled(builder: Builder, name: str, value: Any) -> Any:
    """As the builder's, for tiles too. Indices and masks that read no memory stay lazy, and cost no registers."""
    if type(value) is tuple:
        return tuple(settled(builder, name, item) for item in value)
    if isinstance(value, Method):  # its tile could change before the call
        raise Mistake(f"expected a value, got {value.description}")
    if not isinstance(value, Tile):
        return builder.settled(name, value)
    leaves = value.leaves()
    is_cheap = len(leaves) <= _MOST_LAZY_LEAVES and all(isinstance(leaf, Counting | Formula) for leaf in leaves)
    is_indices = is_cheap and value.format.kind is not float
    is_fixed = isinstance(value, Held) and not value.sources
    return value if is_indices or is_fixed else _machine(builder).held(value, name)


def read_early(builder: Builder, value: Any) -> Any:
    """Settles the tiles that read tensors, in statements that will go before a write that was read already."""
    if type(value) is tuple:
        return tuple(read_early(builder, item) for item in value)
    if not isinstance(value, Tile) or TENSORS not in value.sources:
        return value
    builder.stages[-1].free_shared = range(0)  # the later statements have yet to use that
    return _machine(builder).held(value)


def variable(builder: Builder, name: str, tile: Tile) -> Tile:
    """A copy that `assign` can change."""
    return _machine(builder).held(tile, name, is_variable=True)


def assign(builder: Builder, target: Any, tile: Any) -> bool:
    """Whether the target is a variable that can hold the tile, in which case it now does."""
    if not (isinstance(target, Held) and target.sources and isinstance(tile, Tile)):
        return False
    if tile.shape != target.shape or tile.format is not target.format:
        return False
    _machine(builder).write(target, tile)
    return True
