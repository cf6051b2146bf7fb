"""A kernel's generated source and its binary, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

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
