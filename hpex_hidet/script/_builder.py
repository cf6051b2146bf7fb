"""The program that is being built: its statements so far, and which workers will run them."""

import ast
import enum
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hidet.ir.dtypes import i64
from hidet.ir.expr import Div, Equal, Expr, LogicalAnd, Mod, TensorElement, Var
from hidet.ir.stmt import (
    AssignStmt,
    BlackBoxStmt,
    BreakStmt,
    ContinueStmt,
    DeclareStmt,
    EvaluateStmt,
    ForStmt,
    ForStmtAttr,
    IfStmt,
    SeqStmt,
    Stmt,
)
from hidet.ir.tools import collect, infer_type

from _hpex_kernels.kernel import Target
from hpex_hidet.script import _values as values
from hpex_hidet.script._effects import Effects
from hpex_hidet.script._errors import Location, Mistake
from hpex_hidet.script._on_host import as_test
from hpex_hidet.script._safety import trees

BARRIER = "__syncthreads();"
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


class Workers(NamedTuple):
    """The indices and the sizes of a parallel loop."""

    indices: tuple[Any, ...] = ()
    sizes: tuple[Any, ...] = ()

    @property
    def number(self) -> Any:
        number: Any = 0
        for index, size in zip(self.indices, self.sizes, strict=True):
            number = values.add(values.multiply(number, size), index)
        return number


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
    workers: Workers = field(default_factory=Workers)
    has_blocks: bool = False
    """Whether it is a loop over `blocks`, whose workers are those."""


class Builder:
    def __init__(self, target: Target, location: Location, is_checked: bool) -> None:
        self.target, self.location, self.is_checked = target, location, is_checked
        self.place, self.statements = Place.HOST, list[Stmt]()
        self.stages: list[Stage] = []
        self.scalars: list[Var] = []
        self.sizes: set[Var] = set()
        """The scalars that are sizes of tensors."""
        self.first, self.last = Var("first", i64), Var("last", i64)
        """The run of workers that one CPU thread takes."""
        self.fault = Var("fault", ~i64)
        self.sites: list[tuple[Location, str]] = []
        """What each test would report. The program writes the number of the first that fails to `fault`."""
        self.first_tests: list[Stmt] = []
        """Made outside the loops and beyond the host, so that each later loop starts with them."""
        self.members: Workers | None = None
        """Of the inner parallel loop that is open, or the threads of a block."""
        self.round = Var("round", i64)
        """For `check`, it counts a worker's barriers or inner loops."""
        self.accesses: list[Any] = []
        """A `races.Access` for each that could race."""
        self.shadows: dict[Var, int] = {}
        """A number for each memory that those touch."""
        self.assertions: list[tuple[Expr, Location, str]] = []
        """For the host to test before each launch."""
        self.effects = Effects()
        self.read, self.written = set[str](), set[str]()
        self.limits: dict[Var, Any] = {}
        """What each loop's counter stays below."""
        self.barriers = self.writes = 0
        self.exits = 0
        """How many `break`, `continue` and `return` statements may have skipped the code that comes next."""
        self.open_blocks: tuple[object, ...] = ()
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
        self.exits += isinstance(statement, BreakStmt | ContinueStmt)

    @contextmanager
    def block(self) -> Iterator[list[Stmt]]:
        """Gathers statements apart, for the caller to place."""
        outer = self.statements, self.open_blocks
        self.statements, self.open_blocks = [], (*self.open_blocks, object())
        try:
            yield self.statements
        finally:
            self.statements, self.open_blocks = outer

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

    @property
    def is_unconditional(self) -> bool:
        """Whether every call comes to this point, before its launch."""
        return self.place is Place.HOST and not self._chosen_by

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

    def _test(self, name: str, message: str, *operands: Expr) -> Expr:
        self.sites.append((self.location, message))
        return values.from_header(name, bool, self.fault, values.convert(int, len(self.sites)), *operands)

    def in_bounds(self, index: Any, size: Any, message: str) -> Any:
        """A condition that records a fault where it fails. `message` may have the fields `index` and `size`."""
        if isinstance(index, int) and isinstance(size, int) and 0 <= index < size:
            return True
        return self._test("in_bounds", message, values.convert(int, index), values.convert(int, size))

    def check(self, condition: Any, message: str) -> None:
        if condition is True:
            return
        condition, statements = values.truth(condition), self.statements
        if self.place is Place.HOST:
            condition = values.negation(values.both(*self._chosen_by, values.negation(condition)))
            with suppress(Mistake):
                as_test(condition, self.scalars)
                self.assertions.append((condition, self.location, message))
                return
            statements = self.first_tests
        escaped = message.replace("{", "{{").replace("}", "}}")
        statements.append(EvaluateStmt(self._test("holds", escaped, values.convert(bool, condition))))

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
        if op is ast.FloorDiv:
            overflows = values.both(values.binary(ast.Eq, b, -1), values.binary(ast.Eq, a, -(2**63)))
            self.check(values.negation(overflows), "-2**63 // -1 does not fit in 64 bits")

    def with_safe_divisions(self, value: Any) -> Any:
        """Hidet's task mappings divide by their sizes as C does, which ends the process if one is zero."""
        value = trees.with_children(value, self.with_safe_divisions)
        if not isinstance(value, Div | Mod):
            return value
        operation = (ast.FloorDiv if isinstance(value, Div) else ast.Mod), values.plain(value.a), values.plain(value.b)
        self.check_operands(*operation)
        return values.convert(int, values.binary(*operation))

    def next_round(self) -> None:
        """What a worker's threads do from here on cannot race with what they did before."""
        if self.is_checked:
            self.emit(AssignStmt(self.round, values.add(self.round, 1)))

    @contextmanager
    def shared_among(self, members: Workers) -> Iterator[None]:
        self.members = members
        try:
            yield
        finally:
            self.members = None

    def barrier(self) -> None:
        self.barriers += 1
        self.emit(BlackBoxStmt(BARRIER))
        if self.place is Place.THREAD:
            self.next_round()

    def thread(self) -> Expr:
        return values.from_header("thread", int)
