"""Finds two workers that touch one element, in a way whose result depends on which comes first.

A checked program tells `touch` in safety.h of each access. That keeps a few words for each element that is written.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from hidet.ir.expr import Var
from hidet.ir.stmt import EvaluateStmt, SeqStmt, Stmt
from hidet.ir.type import void
from torch import Tensor

from _hpex_kernels.kernel import Target, ceil_div
from hpex_hidet.script import _values as values
from hpex_hidet.script._arguments import Call
from hpex_hidet.script._builder import Builder, Stage, Use, Workers
from hpex_hidet.script._errors import KernelError, Location, Mistake
from hpex_hidet.script._on_host import as_test
from hpex_hidet.script._safety.spans import extent_of
from hpex_hidet.tuning._users import FAULT_WORDS

MOST_SHARED_ELEMENTS = 2**24
"""On a GPU each block has its own copy of a shared array. Only as many are watched as this allows."""
_SHADOW_WORDS, _VISITS_WORDS = 4, 2
_VERBS = {Use.READ: "reads", Use.ATOMIC: "atomically changes", Use.WRITE: "writes"}


class Access(NamedTuple):
    view: Any
    shadow: int
    indices: tuple[Any, ...]
    use: Use
    stage: Stage
    members: Workers | None
    location: Location
    path: tuple[object, ...]
    """It is made whenever an access is whose path starts with this one."""
    watching: SeqStmt


def _shadow(builder: Builder, view: Any) -> int:
    return builder.shadows.setdefault(view.memory, len(builder.shadows))


def touch(builder: Builder, view: Any, offset: Any, use: Use) -> None:
    """For the access that is recorded next."""
    stage = builder.stages[-1]
    if not view.is_argument and not builder.target.is_cpu:
        offset = values.add(offset, values.multiply(values.from_header("block", int), math.prod(view.sizes)))
    numbers = (
        _shadow(builder, view),
        offset,
        len(builder.accesses) + 1,
        int(use),
        len(builder.stages) if view.is_argument else 0,
        stage.workers.number,
        builder.round,
        -1 if builder.members is None else builder.members.number,
    )
    builder.emit(
        EvaluateStmt(values.from_header("touch", void, builder.fault, *(values.convert(int, n) for n in numbers)))
    )


def record(builder: Builder, view: Any, indices: tuple[Any, ...], use: Use, watching: list[Stmt]) -> None:
    place = builder.stages[-1], builder.members, builder.location, (builder.exits, *builder.open_blocks)
    builder.accesses.append(access := Access(view, _shadow(builder, view), indices, use, *place, SeqStmt(watching)))
    if watching:
        builder.emit(access.watching)


def drop_needless(accesses: Sequence[Access], unchanging: Collection[Var]) -> None:
    for access in accesses:
        if access.view.memory in unchanging:
            access.watching.seq = ()


def shadows(
    accesses: Sequence[Access],
    groups: Sequence[Mapping[str, Tensor]],
    call: Call,
    scalars: Sequence[Var],
    target: Target,
) -> Tensor:
    """A checked program's buffer: its record, a `Shadow` for each tensor, and the `Visits` of each group of arguments
    that share memory, and of each array."""
    by_shadow = {access.shadow: access for access in accesses}
    header = [0] * (FAULT_WORDS + _SHADOW_WORDS * (max(by_shadow, default=0) + 1))
    used = len(header) // _VISITS_WORDS
    of_arguments = {}
    for group in groups:
        levels = 1 + any(a.members is not None and a.view.is_argument and a.view.name in group for a in accesses)
        unit, extents = min(t.itemsize for t in group.values()), [extent_of(t) for t in group.values()]
        first, end = min(start for start, _ in extents), max(stop for _, stop in extents)
        for (name, tensor), (start, stop) in zip(group.items(), extents, strict=True):
            cells = (start - first) // unit
            of_arguments[name] = (
                used + cells * levels,
                (stop - start) // tensor.itemsize,
                tensor.itemsize // unit,
                levels,
            )
        used += ceil_div(end - first, unit) * levels
    for number, access in by_shadow.items():
        if access.view.is_argument:
            shadow = of_arguments.get(access.view.name, (0, 0, 0, 0))
        else:
            blocks = 1 if target.is_cpu else as_test(access.stage.count, scalars)(call.scalars)
            shadow = used, min(blocks * math.prod(access.view.sizes), MOST_SHARED_ELEMENTS), 1, 1
            used += shadow[1]
        header[(start := FAULT_WORDS + _SHADOW_WORDS * number) : start + _SHADOW_WORDS] = shadow
    buffer = torch.zeros(used * _VISITS_WORDS, dtype=torch.int64, device=call.place)
    buffer[: len(header)] = torch.tensor(header, dtype=torch.int64, device="cpu")
    return buffer


def _unravelled(offset: int, sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    index = [0] * len(sizes)
    for axis in sorted(range(len(sizes)), key=lambda axis: -strides[axis]):
        if strides[axis] and sizes[axis] > 1:
            index[axis] = min(offset // strides[axis], sizes[axis] - 1)
            offset -= index[axis] * strides[axis]
    return index


def _element(view: Any, offset: int, call: Call) -> str:
    if view.is_argument:
        index = _unravelled(offset, call.tensors[view.name].shape, call.tensors[view.name].stride())
    else:
        index = _unravelled(offset % math.prod(view.sizes), view.sizes, view.strides)
    return f"{view.name}[{', '.join(map(str, index)) or '()'}]"


def _worker(number: int, sizes: Sequence[Any], call: Call, scalars: Sequence[Var]) -> str:
    """By its loop's indices. An inner loop's sizes may be known only to the kernel."""
    try:
        known = [0, *(as_test(size, scalars)(call.scalars) for size in sizes[1:])]
    except (Mistake, KeyError):
        return f"number {number}"
    index: list[int] = []
    for size in reversed(known[1:]):
        number, last = divmod(number, size or 1)
        index.insert(0, last)
    return str((number, *index) if index else number)


def explained(words: Sequence[int], accesses: Sequence[Access], call: Call, scalars: Sequence[Var]) -> KernelError:
    _, site, offset, earlier_site, worker, member, other, _ = words
    access, earlier = accesses[-site - 1], accesses[earlier_site - 1] if earlier_site else None
    has_blocks = access.stage.has_blocks

    def outer(number: int) -> str:
        return f"{'block' if has_blocks else 'worker'} {_worker(number, access.stage.workers.sizes, call, scalars)}"

    def inner(number: int) -> str:
        sizes = access.members.sizes if access.members else ()
        return f"{'thread' if has_blocks else 'inner worker'} {_worker(number, sizes, call, scalars)}"

    me, them = (outer(worker), outer(other)) if member < 0 else (f"{inner(member)} of {outer(worker)}", inner(other))
    deed = f"{_VERBS[earlier.use]} at line {earlier.location.lineno}" if earlier else "also uses"
    if earlier and earlier.view.name != access.view.name:
        deed += f" through {earlier.view.name}, in the same memory"
        remedy = "pass a copy of one"
    elif has_blocks and member >= 0:
        remedy = "put syncthreads() between the two, or use an atomic"
    else:
        remedy = "give each element to one worker, or use another loop or an atomic"
    element = _element(access.view, offset, call)
    return access.location.error(f"race: {me} {_VERBS[access.use]} {element}, which {them} {deed}; {remedy}")
