"""What only a GPU's program needs, once its proofs are made."""

from collections.abc import Collection
from typing import Any

from hidet.ir import expr, stmt
from hidet.ir.expr import Expr, Var

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import BARRIER
from hpex_hidet.script._safety import trees

WRAPPING = {
    expr.Add: "wrapping_add",
    expr.Sub: "wrapping_subtract",
    expr.Multiply: "wrapping_multiply",
    expr.Neg: "wrapping_negate",
    expr.LeftShift: "shift_left",
}


def wrapping(node: Any, overflowing: Collection[Expr], is_offset: bool = False) -> Any:
    """With those operations made unsigned. NVRTC has no `-fwrapv`, and would drop `0 <= h` for a product of naturals.

    An element's offset stays as it is, since nothing looks at its sign.
    """
    if isinstance(node, expr.TensorElement | stmt.BufferStoreStmt):
        offsets = trees.with_children(node.indices, lambda offset: wrapping(offset, overflowing, True))
        others = {"value": wrapping(node.value, overflowing)} if isinstance(node, stmt.BufferStoreStmt) else {}
        return trees.replaced(node, indices=offsets, **others)
    is_offset &= type(node) in WRAPPING
    done = trees.with_children(node, lambda child: wrapping(child, overflowing, is_offset))
    if is_offset or type(node) not in WRAPPING or node not in overflowing:
        return done
    return values.from_header(WRAPPING[type(node)], int, *trees.operands(done))


def stopping(node: Any, fault: Var) -> Any:
    """With each failed test ending its thread, and then its block. A step that was skipped could keep a loop going."""
    if trees.text(node) == BARRIER:
        return stmt.BlackBoxStmt("script::barrier_or_stop({});", fault)
    node = trees.with_children(node, lambda child: stopping(child, fault))
    return values.from_header("or_stop", bool, node) if trees.is_test(node) else node
