"""Parameters that a launch may leave null."""

from hidet.ir.expr import Expr
from hidet.lang import cast, i64


def is_given(pointer: Expr) -> Expr:
    return cast(pointer, i64) != 0
