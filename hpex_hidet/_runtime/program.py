"""A kernel's generated source and its binary, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Parameter = Literal["pointer", "int64", "float32", "table"]


class CompileError(RuntimeError):
    """A compiler is missing or failed."""


@dataclass(frozen=True)
class Stage:
    """One entry point of a program. All but the first two fields concern CUDA only."""

    name: str
    arguments: list[int]
    """The positions, among the program's parameters, of those that this stage takes."""
    blocks: str = "1"
    """The size of the grid, as a Python expression of `a`, the program's arguments, and of `processors`."""
    threads: int = 1
    shared_bytes: int = 0
    """Dynamic shared memory."""
    tensor_maps: list[str] = field(default_factory=list)
    """Such an expression for the fields of each `TensorMap`. The stage takes them after its arguments."""


@dataclass(frozen=True)
class Program:
    source: str
    parameters: list[Parameter]
    stages: list[Stage]
    binary: bytes = b""
    """A shared library or a cubin. Empty until the source is compiled."""
    log: str = ""
    """What the compiler printed. For CUDA that includes registers, spills and stack."""
    table_words: int = 0
    """On CUDA, the size of the table, if the first parameter is one."""
    names: list[str] = field(default_factory=list)
    """For each parameter of one of our own programs. Those of a group share a name, which starts with a star."""


class Binding(NamedTuple):
    """From a launch's arguments by name to those that a program takes, in its order."""

    tensors: Callable[[Mapping[str, Any]], tuple[Any, ...]]
    scalars: Callable[[Mapping[str, Any]], tuple[float, ...]]

    @classmethod
    def of(cls, program: Program) -> "Binding":
        tensors = sum(kind in ("pointer", "table") for kind in program.parameters)
        return cls(_picker(program.names[:tensors]), _picker(program.names[tensors:]))


def _picker(names: Sequence[str]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """One expression, since a loop would take a tenth of a small call's time."""
    items = (f"{'*' * name.startswith('*')}named[{name.lstrip('*')!r}], " for name in dict.fromkeys(names))
    return eval(f"lambda named: ({''.join(items)})", {"__builtins__": {}})
