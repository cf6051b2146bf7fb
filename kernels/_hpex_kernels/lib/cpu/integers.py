"""`words` as signed integers of 32 or 64 bits."""

from collections.abc import Callable
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.lang import i64

from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.script import primitive


class Arithmetic(NamedTuple):
    same: Callable[..., Expr]
    rising: Callable[..., Expr]
    """Counts up from its argument."""
    plus: Callable[..., Expr]
    """Adds a scalar to each."""
    exceeds: Callable[..., Expr]
    """All ones where the first is the larger."""


def _arithmetic(name: str) -> Arithmetic:
    vector = f"({name}_t __attribute__((vector_size(sizeof(words)))))"
    numbers = "(words)LANE" if name == "int32" else "((words)LANE / 2 & (words)(LANE % 2 == 0))"
    return Arithmetic(
        primitive(f"same_{name}", [i64], words, f"(words)({vector}words{{}} + ({name}_t)a)"),
        primitive(f"rising_{name}", [i64], words, f"(words)({vector}{numbers} + ({name}_t)a)"),
        primitive(f"plus_{name}", [words, i64], words, f"(words)({vector}a + ({name}_t)b)"),
        primitive(f"exceeds_{name}", [words, words], words, f"(words)({vector}a > {vector}b)"),
    )


ARITHMETIC = {name: _arithmetic(name) for name in ("int32", "int64")}
