"""The names that a kernel imports to make tiles. `operations.py` gives them their meaning inside one."""

from typing import Any

from hpex_hidet.script._vocabulary import _only_in_kernels


def zeros(rows: int, columns: int) -> Any:
    """A tile of float zeros."""
    _only_in_kernels("zeros")


def full(rows: int, columns: int, value: Any) -> Any:
    """A tile that has this float, int or bool everywhere."""
    _only_in_kernels("full")


def arange(count: int) -> Any:
    """A tile of one row, which counts from 0. `arange(count).T` is the column."""
    _only_in_kernels("arange")


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """Chooses for each element. Any of the three may be a tile or a number."""
    _only_in_kernels("where")
