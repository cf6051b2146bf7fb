"""Changes to an element that any number of workers may make at once. They order no other access."""

import ast
import functools
from collections.abc import Callable
from typing import Any

from hidet.ir.expr import Address, Cast, Expr, Var
from hidet.ir.stmt import AssignStmt, DeclareStmt, SeqStmt, WhileStmt

from hpex_hidet.script import _tiles as tiles
from hpex_hidet.script import _values as values
from hpex_hidet.script import _vocabulary as vocabulary
from hpex_hidet.script._builder import Builder, Place
from hpex_hidet.script._effects import Unordered
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._intrinsics import INTRINSICS
from hpex_hidet.script._loops import Parallel
from hpex_hidet.script._views import Span, View, _flat, by_one_thread, new_array

_DTYPES = "float32", "float16", "bfloat16", "int64", "int32", "int16"
"""A GPU has no atomic access to a single byte."""

_UPDATES: dict[str, Callable[..., Any]] = {
    "add": values.add,
    "max": functools.partial(values.extreme, "max"),
    "min": functools.partial(values.extreme, "min"),
    "cas": lambda old, expected, value: values.select(values.binary(ast.Eq, old, expected), value, old),
}


def _is_private(tensor: View) -> bool:
    return not tensor.memory.type.is_pointer()


def _has_instruction(builder: Builder, name: str, tensor: View) -> bool:
    if _is_private(tensor) or tensor.format.item.nbytes < 4 or name == "cas":
        return False
    is_int = tensor.format.kind is int
    return is_int or name == "add" if builder.target.kind == "cuda" else is_int and name == "add"


def _by_swapping(builder: Builder, tensor: View, address: Expr, update: Callable[[Expr], Expr]) -> Expr:
    """Tries again whenever another worker came between the load and the store."""
    form, target, seen = tensor.format, builder.target, Var("seen", tensor.format.item)
    builder.emit(DeclareStmt(seen, values.from_header("peek", form.item, address)))
    wanted = form.encode(update(form.decode(seen, target)), target)
    is_done = values.from_header(
        "swap_own" if _is_private(tensor) else "try_swap", bool, address, Address(seen), wanted
    )
    builder.emit(WhileStmt(values.negation(is_done), SeqStmt([])))
    return seen


def _change(builder: Builder, name: str, tensor: View, index: Any, operands: tuple[Expr, ...]) -> Var:
    form = tensor.format
    old = builder.declare("old", form.kind(0))
    with tensor.atomic_place(builder, index) as address:
        if _has_instruction(builder, name, tensor):
            item = values.from_header(f"fetch_{name}", form.item, address, form.encode(operands[0], builder.target))
        else:
            item = _by_swapping(builder, tensor, address, lambda seen: _UPDATES[name](seen, *operands))
        builder.emit(AssignStmt(old, form.decode(item, builder.target)))
    return old


def _operands(name: str, tensor: Any, given: tuple[Any, ...]) -> tuple[Expr, ...]:
    if not isinstance(tensor, View):
        raise Mistake(f"atomic_{name} takes a tensor and then an index, got {values.describe(tensor)} for the tensor")
    if (form := tensor.format).name not in _DTYPES:
        raise Mistake(f"atomic_{name} needs one of the dtypes {', '.join(_DTYPES)}, and {tensor.name} has {form.name}")
    if form.kind is int and float in map(values.kind, given):
        raise Mistake(f"{tensor.name} holds {form.name}, and would cut this float short; convert it first")
    *expected, value = (values.convert(form.kind, operand) for operand in given)
    return *expected, Cast(Cast(value, form.item), values.TYPES[int]) if form.kind is int else value  # as a store wraps


def _noting_order(builder: Builder, name: str, old: Var) -> Expr:
    """For deterministic mode. The old value is marked, since it counts only if the kernel goes on to use it."""
    unordered, here, kind = builder.effects.unordered, builder.location, values.kind(old)
    if name == "cas" or (name == "add" and kind is float):
        unordered.append(Unordered(here, "atomic_cas" if name == "cas" else "an atomic sum of floats"))
    mark = f"old_value<{len(unordered)}>"
    unordered.append(Unordered(here, f"the old value from atomic_{name}", trace=mark))
    return values.from_header(mark, kind, old)


def _with_tile(name: str, builder: Builder, tensor: View, corner: Any, tile: tiles.Tile) -> None:
    """Element by element, on the last two axes. As in a store, what lies past their ends is left out."""
    if len(indices := _flat(corner)) < 2:
        raise Mistake(f"atomic_{name} needs the row and the column of a tile's corner, got {len(indices)} indices")
    *leading, top, left = builder.settled("corner", tuple(values.integer("an index", index) for index in indices))
    staged = new_array(builder, "staged", tile.format.kind, tile.shape)
    tiles.store(builder, staged, tiles.Cut(tuple(Span(0, size) for size in tile.shape)), tile)

    def change(within: tuple[Any, Any]) -> None:
        place = values.add(top, within[0]), values.add(left, within[1])
        with builder.when(values.both(*map(values.less, place, tensor.sizes[-2:]))):
            _atomic(name, builder, tensor, (*leading, *place), staged.load(builder, within))

    Parallel(tile.shape, None, is_tuple=True).run_inside(builder, change)


def _atomic(name: str, builder: Builder, tensor: Any, index: Any, *given: Any) -> Expr | None:
    builder.require_worker(f"atomic_{name}")
    if name != "cas" and isinstance(tensor, View) and isinstance(given[0], tiles.Tile):
        _with_tile(name, builder, tensor, index, given[0])
        return None
    index, operands = builder.settled("operand", (index, _operands(name, tensor, given)))
    if builder.place is Place.TEAM:  # one thread acts for the block, and tells the others what it found
        found = new_array(builder, "found", tensor.format.kind, (1,))
        with by_one_thread(builder):
            found.store(builder, 0, _change(builder, name, tensor, index, operands))
        old = builder.declare("old", found.load(builder, 0))
    else:
        old = _change(builder, name, tensor, index, operands)
    return _noting_order(builder, name, old)


def atomic_add(builder: Builder, tensor: Any, index: Any, value: Any) -> Expr | None:
    return _atomic("add", builder, tensor, index, value)


def atomic_max(builder: Builder, tensor: Any, index: Any, value: Any) -> Expr | None:
    return _atomic("max", builder, tensor, index, value)


def atomic_min(builder: Builder, tensor: Any, index: Any, value: Any) -> Expr | None:
    return _atomic("min", builder, tensor, index, value)


def atomic_cas(builder: Builder, tensor: Any, index: Any, expected: Any, value: Any) -> Expr | None:
    return _atomic("cas", builder, tensor, index, expected, value)


INTRINSICS.update({getattr(vocabulary, f.__name__): f for f in (atomic_add, atomic_max, atomic_min, atomic_cas)})
