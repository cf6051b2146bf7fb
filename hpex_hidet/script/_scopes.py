"""What each name in a kernel stands for."""

import builtins
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from hidet.ir.expr import Var
from hidet.ir.stmt import AssignStmt

from hpex_hidet.script import _tiles as tiles
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._foreign import advice
from hpex_hidet.script._reads import Reads
from hpex_hidet.script._sources import Definition, local_names
from hpex_hidet.script._views import View


class Variable(NamedTuple):
    """A number that may be assigned again at run time, by the worker that declared it."""

    var: Var
    place: Place


_ENDED = object()


@dataclass(eq=False)
class Scopes:
    """The names of one call of one function: a dict for each run-time block that is open, the outermost first."""

    builder: Builder
    reads: Reads
    function: FunctionType
    definition: Definition
    enclosing: "Scopes | None" = None
    """Where it was defined, if that was inside the kernel."""
    blocks: list[dict[str, Any]] = field(default_factory=lambda: [{}])

    def __post_init__(self) -> None:
        self._locals, self._reassigned = local_names(self.definition)

    def frozen(self) -> "Scopes":
        """The blocks that are open now, for a function that is defined in them."""
        return dataclasses.replace(self, blocks=list(self.blocks))

    @contextmanager
    def block(self) -> Iterator[dict[str, Any]]:
        self.blocks.append({})
        try:
            yield self.blocks[-1]
        finally:
            self.blocks.pop()

    def _holder(self, name: str) -> dict[str, Any] | None:
        return next((block for block in reversed(self.blocks) if name in block), None)

    def read(self, name: str) -> Any:
        holder = self._holder(name)
        if holder is not None and holder[name] is not _ENDED:
            return holder[name].var if isinstance(holder[name], Variable) else holder[name]
        if holder is not None or name in self._locals:
            raise Mistake(
                f"{name} has no value here; what a loop or one branch of an `if` sets is gone after it, "
                "unless it was assigned before"
            )
        return self.enclosing.read(name) if self.enclosing else values.plain(self._from_python(name))

    def _from_python(self, name: str) -> Any:
        namespace, free = self.function.__globals__, self.function.__code__.co_freevars
        if name in free:
            cell = (self.function.__closure__ or ())[free.index(name)]
            return self.reads.read(id(cell), lambda: cell.cell_contents)
        value = self.reads.read((id(namespace), name), lambda: namespace.get(name, _ENDED))
        if value is _ENDED and not hasattr(builtins, name):
            raise Mistake(f"the name {name} is not defined{advice(name)}")
        return getattr(builtins, name) if value is _ENDED else value

    @staticmethod
    def _named(name: str, value: Any) -> Any:
        """A new array or index takes the user's name for it, in errors and in the generated source."""
        if isinstance(value, View) and value.memory.hint == "array" and not value.is_argument:
            value.memory.hint, value = name, dataclasses.replace(value, name=name)
        elif isinstance(value, Var) and value.hint == "worker":
            value.hint = name
        return value

    def define(self, name: str, value: Any) -> None:
        """Binds the name afresh in the innermost block."""
        builder, value = self.builder, self._named(name, value)
        if builder.place is Place.HOST:
            self.blocks[-1][name] = value
        elif values.is_number(value) and name in self._reassigned:
            self.blocks[-1][name] = Variable(builder.declare(name, value), builder.place)
        elif isinstance(value, tiles.Tile) and name in self._reassigned:
            self.blocks[-1][name] = tiles.variable(builder, name, value)
        else:
            self.blocks[-1][name] = tiles.settled(builder, name, value)

    def define_counter(self, name: str, value: Any) -> None:
        """A comprehension's names are its own, whatever the function does with the same ones."""
        self.blocks[-1][name] = tiles.settled(self.builder, name, self._named(name, value))

    def count_with(self, name: str, value: Any) -> None:
        """Binds a `for` loop's name. After the loop Python would give its last value, so a variable of that name takes
        each one, and whatever else the name meant before must not show again."""
        old = (self._holder(name) or {}).get(name)
        is_own = isinstance(old, Variable) and old.place is self.builder.place
        if is_own and old and values.is_number(value) and values.kind(value) is values.kind(old.var):
            self._update(name, old.var, value)
            return
        for block in self.blocks:
            if name in block:
                block[name] = _ENDED
        self.define(name, value)

    def assign(self, name: str, value: Any) -> None:
        holder = self._holder(name)
        old = _ENDED if holder is None else holder[name]
        if isinstance(old, Variable) and old.place is self.builder.place and values.is_number(value):
            self._update(name, old.var, value)
        elif tiles.assign(self.builder, old, value):
            pass
        elif old is _ENDED or holder is self.blocks[-1] or name == "_":
            self.define(name, value)
        elif tiles.has_tile((old, value)):
            raise Mistake(
                f"{name} is {values.describe(old.var if isinstance(old, Variable) else old)}, as its first value was, "
                f"and cannot become {values.describe(value)} inside a run-time loop or `if`; "
                "script.zeros(rows, columns) and tile.to(dtype) give the shape and dtype"
            )
        elif values.is_number(old.var if isinstance(old, Variable) else old) and values.is_number(value):
            raise Mistake(
                f"{name} was set outside this parallel loop, and its workers cannot change it; use another name, "
                "or sum, max or min of a generator"
            )
        else:
            raise Mistake(f"{name} cannot become {values.describe(value)} inside a run-time loop or `if`")

    def _update(self, name: str, variable: Var, value: Any) -> None:
        old, new = values.kind(variable), values.kind(value)
        if values.widest(old, new) is not old:
            start = {int: "0", float: "0.0", values.Vector: "a vector"}[new]
            raise Mistake(
                f"{name} is {values.describe(variable)}, as its first value was, and cannot hold "
                f"{values.describe(value)}; start it as {start}"
            )
        self.builder.emit(AssignStmt(variable, values.convert(old, value)))
