"""The program that is being built: its statements so far, and which workers will run them."""

import ast
import enum
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hidet.ir.dtypes import i64
from hidet.ir.expr import Equal, Expr, LogicalAnd, TensorElement, Var
from hidet.ir.stmt import BlackBoxStmt, DeclareStmt, EvaluateStmt, ForStmt, ForStmtAttr, IfStmt, SeqStmt, Stmt
from hidet.ir.tools import collect, infer_type

from _hpex_kernels.kernel import Target
from hpex_hidet.script import _values as values
from hpex_hidet.script._effects import Effects
from hpex_hidet.script._errors import Location, Mistake

_GUESSED_TURNS = 256  # of a loop whose length the host cannot tell


class Place(enum.Enum):
    HOST = "outside every parallel loop"
    WORKER = "in a parallel loop"
    TEAM = "in a parallel loop that holds another, so that on a GPU a whole block runs it"
    MEMBER = "in the inner of two parallel loops"
    THREAD = "in a loop over blocks"


class Use(enum.IntEnum):
    """Two workers may share an element if both only read it, or both only change it atomically."""

    READ = 1
    ATOMIC = 2
    WRITE = READ | ATOMIC


@dataclass
class Stage:
    """One outermost parallel loop. `count` is its workers on the CPU, and its blocks on a GPU."""

    location: Location
    count: Any
    threads: int
    body: Stmt | None = None
    shared_bytes: int = 0
    free_shared: range = range(0)
    """The bytes that tiles have finished with."""
    private_bytes: int = 0
    accesses: Any = 0.0
    """A rough count, which tells whether the CPU's other threads are worth waking."""


class Builder:
    def __init__(self, target: Target, location: Location, is_checked: bool) -> None:
        self.target, self.location, self.is_checked = target, location, is_checked
        self.place, self.statements = Place.HOST, list[Stmt]()
        self.stages: list[Stage] = []
        self.scalars: list[Var] = []
        self.first, self.last = Var("first", i64), Var("last", i64)
        """The run of workers that one CPU thread takes."""
        self.fault = Var("fault", ~i64)
        self.sites: list[tuple[Location, str]] = []
        """What each check would report. A checked program writes the number of the first that fails to `fault`."""
        self.assertions: list[tuple[Expr, Location, str]] = []
        """For the host to test before each launch."""
        self.effects = Effects()
        self.read, self.written = set[str](), set[str]()
        self.limits: dict[Var, Any] = {}
        """What each loop's counter stays below."""
        self.barriers = 0
        self._equals: dict[Var, set[Var]] = {}
        self._arm: tuple[list[Stmt], list[Stmt]] | None = None
        self._chosen_by: list[Any] = []
        self._turns: list[Any] = []
        self._has_counted = False

    @property
    def lanes(self) -> int:
        return self.target.lanes if self.target.is_cpu else 1

    def require_worker(self, what: str) -> None:
        if self.place is Place.HOST:
            raise Mistake(f"{what} must be inside a loop over parallel(...) or blocks(...)")

    def emit(self, statement: Stmt) -> None:
        self.statements.append(statement)

    @contextmanager
    def block(self) -> Iterator[list[Stmt]]:
        """Gathers statements apart, for the caller to place."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer

    @contextmanager
    def arm(self, condition: Any) -> Iterator[list[Stmt]]:
        """A block for the arm of a conditional expression that `condition` chooses."""
        outer, before = self._arm, self._before_arm()
        with self.block() as statements:
            self._arm = statements, before
            self._chosen_by.append(condition)
            try:
                yield statements
            finally:
                self._arm = outer
                self._chosen_by.pop()

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        outer, self.place = self.place, place
        try:
            yield
        finally:
            self.place = outer

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        with self.block() as body:
            yield
        self.emit(SeqStmt(body) if condition is True else IfStmt(values.convert(bool, condition), SeqStmt(body)))

    @contextmanager
    def repeated(self, turns: Any) -> Iterator[None]:
        self._turns.append(turns if turns is not None and self.is_uniform(turns) else _GUESSED_TURNS)
        outer, self._has_counted = self._has_counted, False
        try:
            yield
        finally:
            self._turns.pop()
            self._has_counted = outer

    @contextmanager
    def loop(
        self, counter: Var, extent: Any, *, attribute: Any = None, independent: bool = False, turns: int | None = None
    ) -> Iterator[Var]:
        """With `independent`, g++ may run neighbouring turns in the lanes of a vector. `turns` is for `accesses`."""
        self.limits[counter], private_bytes = extent, self.stages[-1].private_bytes
        with self.block() as body, self.repeated(turns or extent):
            yield counter
        # The lanes would share an array that is declared in the body.
        if independent and not self.is_checked and private_bytes == self.stages[-1].private_bytes:
            self.emit(BlackBoxStmt("#pragma GCC ivdep"))
        self.emit(ForStmt(counter, values.convert(int, extent), SeqStmt(body), attr=attribute or ForStmtAttr()))

    def count_access(self) -> None:
        if not self._has_counted:
            stage, self._has_counted = self.stages[-1], True
            stage.accesses = values.add(stage.accesses, functools.reduce(values.multiply, self._turns, 1.0))

    def declare(self, name: str, value: Any) -> Var:
        kind = values.kind(value)
        variable = Var(name, values.TYPES[kind])
        self.emit(DeclareStmt(variable, values.convert(kind, value)))
        return variable

    def _before_arm(self) -> list[Stmt]:
        is_first_in_arm = self._arm and self._arm[0] is self.statements and not self.statements
        return self._arm[1] if self._arm and is_first_in_arm else self.statements

    def assume(self, condition: Any, message: str) -> None:
        """Has the host test it, and remembers which sizes are then equal."""
        self.assertions.append((condition, self.location, message))
        parts = [condition]
        for part in parts:
            if isinstance(part, LogicalAnd):
                parts += part.a, part.b
            elif isinstance(part, Equal) and isinstance(part.a, Var) and isinstance(part.b, Var):
                group = self._equals.get(part.a, {part.a}) | self._equals.get(part.b, {part.b})
                self._equals.update(dict.fromkeys(group, group))

    def is_within(self, indices: Sequence[Any], sizes: Sequence[Any]) -> bool:
        """Whether each index is the counter of a loop over its axis, and so is good whatever branch is taken."""
        limits = [self.limits.get(index) if isinstance(index, Var) else None for index in indices]
        return all(limit in self._equals.get(size, {size}) for limit, size in zip(limits, sizes, strict=True))

    def hoisted(self, load: Expr) -> Expr:
        """Moves a load that cannot be out of bounds out of a conditional expression. AVX2 has no masked loads of
        fewer than 32 bits, so g++ could not vectorise the loop otherwise."""
        if (before := self._before_arm()) is self.statements:
            return load
        before.append(DeclareStmt(variable := Var("loaded", infer_type(load)), load))
        return variable

    def is_uniform(self, value: Any) -> bool:
        """Whether it follows from the kernel's sizes and numbers alone."""
        if not isinstance(value, Expr):
            return True
        known = set(self.scalars)
        return all(
            isinstance(leaf, Var) and (leaf in known or leaf.type.is_func_type())
            for leaf in collect(value, (Var, TensorElement))
        )

    def settled(self, name: str, value: Any) -> Any:
        """The value as it is now, whatever is assigned or stored later."""
        if type(value) is tuple:
            return tuple(self.settled(name, item) for item in value)
        if self.is_uniform(value) or value in self.limits:
            return value
        return self.declare(name, value)

    def in_bounds(self, index: Any, size: Any, message: str) -> Any:
        """A condition that records a fault where it fails. `message` may have the fields `index` and `size`."""
        if not self.is_checked:
            return True
        self.sites.append((self.location, message))
        numbers = (values.convert(int, number) for number in (len(self.sites), index, size))
        return values.from_header("in_bounds", bool, self.fault, *numbers)

    def check(self, condition: Any, message: str) -> None:
        if self.is_checked and self.place is not Place.HOST:
            escaped = message.replace("{", "{{").replace("}", "}}")
            self.emit(EvaluateStmt(self.in_bounds(0, values.convert(bool, condition), escaped)))

    def check_operands(self, op: type, a: Any, b: Any) -> None:
        """Reports the ints for which Python's operator would raise, or would give what is no 64-bit int."""
        if not (values.varies((a, b)) and values.is_number(a) and values.is_number(b)):
            return
        if values.widest(values.kind(a), values.kind(b), int) is not int:
            return
        if op in (ast.FloorDiv, ast.Mod) and isinstance(b, Expr):
            self.check(b, "division by zero")
        elif op in (ast.LShift, ast.RShift) and isinstance(b, Expr):
            self.check(values.less(-1, b), "negative shift count")
        elif op is ast.Pow and isinstance(b, Expr):
            self.check(values.less(-1, b), "an int to a negative power is no int; make the base a float")

    def barrier(self) -> None:
        self.barriers += 1
        self.emit(BlackBoxStmt("__syncthreads();"))

    def thread(self) -> Expr:
        return values.from_header("thread", int)
