"""Outputs that share memory with themselves, or with other arguments."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from hidet.ir.expr import Constant, Expr, Var
from hidet.ir.stmt import AssignStmt
from torch import Tensor

from hpex_hidet.script._arguments import Call
from hpex_hidet.script._builder import Use, Workers
from hpex_hidet.script._errors import Location
from hpex_hidet.script._lowering import Lowered
from hpex_hidet.script._safety import trees
from hpex_hidet.script._safety.races import Access
from hpex_hidet.script._safety.spans import are_apart, extent_of, overlaps_itself

_MOST_REMEMBERED = 1024
_ALIGNMENT = 64


def _accesses_to(name: str, lowered: Lowered) -> list[Access]:
    return [access for access in lowered.accesses if access.view.is_argument and access.view.name == name]


def refuse_own(name: str, tensor: Tensor, lowered: Lowered, kernel: Location) -> None:
    if not tensor.is_contiguous() and overlaps_itself(tuple(tensor.shape), tensor.stride()):
        where = next((access.location for access in _accesses_to(name, lowered) if access.use is not Use.READ), kernel)
        raise where.error(
            f"{name} is written, so each element needs memory of its own, "
            f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
        )


def groups(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Tensors whose ranges of addresses overlap go together."""
    found, end = list[dict[str, Tensor]](), 0
    for (start, stop), name in sorted((extent_of(tensor), name) for name, tensor in tensors.items()):
        if start < stop:
            if start >= end:
                found.append({})
            found[-1][name], end = tensors[name], max(end, stop)
    return found


def copies(tensors: Mapping[str, Tensor], written: Collection[str]) -> dict[str, Tensor]:
    """Of those that a launch would change. They overlap as the originals do."""
    found = dict(tensors)
    for group in groups(tensors):
        if group.keys() & written:
            first = min(tensor.data_ptr() for tensor in group.values()) // _ALIGNMENT * _ALIGNMENT
            size = max(extent_of(tensor)[1] for tensor in group.values()) - first
            memory = next(iter(group.values())).new_zeros(size, dtype=torch.uint8).untyped_storage()
            for name, tensor in group.items():
                offset, steps = (tensor.data_ptr() - first) // tensor.itemsize, tensor.stride()
                found[name] = tensor.detach().new_empty(0).set_(memory, offset, tensor.shape, steps)
                once = [size if step else 1 for size, step in zip(tensor.shape, steps, strict=True)]
                found[name].as_strided(once, steps).copy_(tensor.detach().as_strided(once, steps))
    return found


def _spelling(indices: tuple[Any, ...]) -> list[Any]:
    def word(node: Any) -> Any:
        if isinstance(node, Var):
            return node.name or id(node)
        return repr(node.value) if isinstance(node, Constant) else type(node) if isinstance(node, Expr) else repr(node)

    return [word(node) for node in trees.nodes(indices)]


def _is_owned(workers: Workers, a: Access, b: Access) -> bool:
    """Whether only one of these workers can reach an element through the two."""
    axes = list(zip(a.indices, b.indices, strict=True))
    return all(any(x is counter and y is counter for x, y in axes) for counter in workers.indices)


def _always_comes_with(store: Access, other: Access) -> bool:
    """Whether a worker that makes the other access also stores to that element."""
    if store.use is not Use.WRITE or other.path[: len(store.path)] != store.path:
        return False
    if (spelling := _spelling(store.indices)) != _spelling(other.indices):
        return False
    return not any(isinstance(node, AssignStmt) and id(node.var) in spelling for node in trees.nodes(store.stage.body))


def _cannot_race(a: Access, b: Access) -> bool:
    """If the two tensors are one, and no store races by itself."""
    if a.stage is not b.stage or a.use is b.use is not Use.WRITE:
        return True
    if _is_owned(a.stage.workers, a, b) and (not a.members or a.members is not b.members or _is_owned(a.members, a, b)):
        return True
    return _always_comes_with(a, b) or _always_comes_with(b, a)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _is_plainly_harmless(first: str, second: str, tensors: Mapping[str, Tensor], lowered: Lowered) -> bool:
    if _layout(tensors[first]) != _layout(tensors[second]):
        return are_apart(tensors[first], tensors[second])
    if (key := (first, second)) not in lowered.harmless_overlaps:
        pairs = itertools.product(_accesses_to(first, lowered), _accesses_to(second, lowered))
        lowered.harmless_overlaps[key] = all(_cannot_race(a, b) for a, b in pairs)
    return lowered.harmless_overlaps[key]


def clear(call: Call, lowered: Lowered, try_out: Callable[[Sequence[str]], None]) -> None:
    """An overlap that is not plainly harmless goes to `try_out`, once for each layout. That raises if it races."""
    doubtful = [
        name
        for pair in itertools.combinations(call.tensors, 2)
        if not lowered.written.isdisjoint(pair) and not _is_plainly_harmless(*pair, call.tensors, lowered)
        for name in pair
    ]
    if not (doubtful and lowered.accesses):
        return
    origin, names = call.tensors[doubtful[0]].data_ptr(), list(dict.fromkeys(doubtful))
    offsets = tuple((name, call.tensors[name].data_ptr() - origin) for name in names)
    key = offsets, tuple(scalar for scalar in call.scalars if isinstance(scalar, int))
    if key not in lowered.harmless_overlaps:
        try_out(names)
        if len(lowered.harmless_overlaps) >= _MOST_REMEMBERED:
            lowered.harmless_overlaps.clear()
        lowered.harmless_overlaps[key] = True
