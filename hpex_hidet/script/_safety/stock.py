"""Tests the accesses of a `@hidet.script` kernel, whose tensors are by now flat and may be reached through pointers."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from hidet.ir import expr, stmt
from hidet.ir.expr import Expr, Var
from hidet.ir.tools import infer_type
from hidet.ir.type import DataType, PointerType, TensorPointerType, TensorType

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._safety import trees


class Region(NamedTuple):
    name: str
    start: Var
    count: Any
    item_bytes: int


def item_type(kind: Any) -> Any:
    if isinstance(kind, TensorPointerType):
        return kind.tensor_type.dtype
    return kind.dtype if isinstance(kind, TensorType) else kind.base_type if isinstance(kind, PointerType) else kind


def _may_act(node: Any) -> bool:
    calls = (part for part in trees.nodes(node) if isinstance(part, expr.Call))
    return any(not call.func_var.name.startswith("script::") for call in calls)


class _Guard:
    def __init__(self, builder: Builder, body: stmt.Stmt, regions: Mapping[Var, Region], shared_bytes: int) -> None:
        self._builder, self._shared_bytes = builder, shared_bytes
        self._regions: dict[Any, Region | None] = dict(regions)
        for node in trees.nodes(body):
            if isinstance(node, stmt.DeclareStmt) and isinstance(kind := node.var.type, TensorType):
                self._regions[node.var] = Region(
                    node.var.hint, node.var, values.plain(kind.shape[0]), kind.dtype.nbytes
                )
        settings = [
            (node.var, node.value if isinstance(node, stmt.AssignStmt) else node.init)
            for node in trees.nodes(body)
            if isinstance(node, stmt.AssignStmt | stmt.DeclareStmt) and node.var.type.is_pointer()
        ]
        for pointer, value in [(pointer, value) for pointer, value in settings if value is not None] * len(settings):
            found = self._region(value)  # again and again, as a loop may swap two pointers
            is_same = found is not None and self._regions.setdefault(pointer, found) is found
            self._regions[pointer] = found if is_same and pointer not in regions else None

    def _region(self, pointer: Any) -> Region | None:
        if isinstance(pointer, Var) and pointer.name == "dynamic_shared":
            return self._regions.setdefault("dynamic_shared", Region("shared memory", pointer, self._shared_bytes, 1))
        if isinstance(pointer, expr.Cast):
            return self._region(pointer.expr)
        if isinstance(pointer, expr.Add | expr.Sub):
            return self._region(pointer.a)
        if isinstance(pointer, expr.Address) and isinstance(pointer.expr, expr.TensorElement):
            return self._region(pointer.expr.base)
        return self._regions.get(pointer) if isinstance(pointer, Var) else None

    def _test(self, pointer: Expr, index: Any) -> Any:
        region, item = self._region(pointer), item_type(infer_type(pointer))
        if region is None or not isinstance(item, DataType) or _may_act((pointer, index)):
            return True
        count, index = region.count, values.plain(index)
        if pointer is not region.start:
            index = values.add(values.from_header("items_between", int, region.start, pointer), index)
            count = values.binary(ast.FloorDiv, values.multiply(count, region.item_bytes), item.nbytes)
        message = f"element {{index}} is out of bounds for {region.name}, which has {{size}}"
        return self._builder.in_bounds(index, count, message)

    def _store(self, store: stmt.BufferStoreStmt) -> stmt.Stmt:
        """What acts is worked out once, and whether or not the store is skipped."""
        before, operands = list[stmt.Stmt](), [store.value, *store.indices]
        for position, operand in enumerate(operands):
            if _may_act(operand):
                operands[position] = Var("operand", infer_type(operand))
                before.append(stmt.DeclareStmt(operands[position], operand))
        store = trees.replaced(store, value=operands[0], indices=operands[1:])
        is_inside = self._test(store.buf, operands[1])
        return stmt.SeqStmt([*before, store if is_inside is True else stmt.IfStmt(is_inside, store)])

    def rewrite(self, node: Any) -> Any:
        if isinstance(node, expr.Address | expr.Reference):  # neither loads its element
            return trees.replaced(node, expr=trees.with_children(node.expr, self.rewrite))
        if isinstance(node, stmt.AsmStmt | stmt.BlackBoxStmt):
            return node
        node = trees.with_children(node, self.rewrite)
        if isinstance(node, stmt.BufferStoreStmt):
            return self._store(node)
        if isinstance(node, expr.TensorElement):
            is_inside = self._test(node.base, node.indices[0])
        elif isinstance(node, expr.Call) and node.func_var.name.startswith("cuda_atomic"):
            is_inside = self._test(node.args[0], 0)
        else:
            is_inside = self._test(node.expr, 0) if isinstance(node, expr.Dereference) else True
        return (
            node
            if is_inside is True
            else expr.IfThenElse(is_inside, node, expr.Cast(expr.convert(0), infer_type(node)))
        )


def _without_lets(node: Any) -> Any:
    node = trees.with_children(node, _without_lets)
    if not isinstance(node, stmt.LetStmt):
        return node
    return stmt.SeqStmt([*map(stmt.DeclareStmt, node.bind_vars, node.bind_values), node.body])


def guarded(builder: Builder, body: stmt.Stmt, regions: Mapping[Var, Region], shared_bytes: int) -> stmt.Stmt:
    """With a test at each access whose pointer can come from only one tensor or array."""
    body = _without_lets(body)
    return _Guard(builder, body, regions, shared_bytes).rewrite(body)
