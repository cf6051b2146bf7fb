"""The generator that `argmax`, `argmin` and `scan` take."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpex_hidet.script import _loops as loops
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._expressions import Expressions


class Terms:
    """A generator's loop, and its term, which is read wherever the caller asks for it."""

    def __init__(self, reader: Expressions, name: str, call: ast.Call) -> None:
        match call.args:
            case [ast.GeneratorExp(generators=[clause]) as generator, *_]:
                self._reader, self._clause, self._term = reader, clause, generator.elt
            case _:
                raise Mistake(f"{name} takes a generator with one `for`, as in {name}(x[i, j] for j in parallel(n))")
        reader.builder.require_worker(name)
        self.loop, self.has_filter = reader.iterable(clause.iter), bool(clause.ifs)

    def for_each(self, body: loops.Body) -> None:
        if isinstance(self.loop, loops.Loop):
            self.loop.run(self._reader.builder, body)
        else:
            for item in self.loop:
                body(item)

    @contextmanager
    def at(self, item: Any) -> Iterator[Any]:
        """The term for one item of the loop, in a block that the filter guards. It is None if that can never pass."""
        reader = self._reader
        with reader.scopes.block():
            reader.bind(self._clause.target, item, reader.scopes.define_counter)
            with reader.only_if(self._clause.ifs) as is_possible:
                yield reader.visit(self._term) if is_possible else None
