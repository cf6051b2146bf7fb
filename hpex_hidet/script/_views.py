"""Tensors as a kernel sees them: its arguments, and the arrays that it declares."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from hidet.ir.dtypes import i32, i64, u8
from hidet.ir.expr import Address, Cast, Expr, TensorElement, Var
from hidet.ir.stmt import BlackBoxStmt, BufferStoreStmt, DeclareStmt, EvaluateStmt
from hidet.ir.type import tensor_type

from _hpex_kernels.kernel import ceil_div
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place, Use
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import FORMATS, Format, format_of
from hpex_hidet.script._safety import races, trees

MOST_PRIVATE_BYTES = {"cpu": 1 << 20, "cuda": 1 << 17, "emulator": 1 << 17}


class Lanes(NamedTuple):
    """The index `start : start + lanes()`."""

    start: Any


class Span(NamedTuple):
    """The index `start : start + extent`. As in Python, it stops at the end of its axis."""

    start: Any
    extent: Any


class Reached(NamedTuple):
    """Where an access goes. For spans, that is their first element."""

    is_inside: Any
    """Evaluating it reports a bad index. Memory may be touched only where it holds."""
    element: TensorElement
    counts: tuple[Any, ...]
    """For each span, how much of it lies before the end of its axis."""


def _flat(index: Any) -> tuple[Any, ...]:
    return tuple(part for item in index for part in _flat(item)) if type(index) is tuple else (index,)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    name: str
    memory: Var
    format: Format
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    is_argument: bool = False
    taken: tuple[Any, ...] = ()
    """The leading indices that are given already, as in `row = x[i]`."""
    is_shared: bool = False
    """Whether it is an array that several threads or inner workers can reach."""

    @property
    def description(self) -> str:
        return f"the tensor {self.name}, which needs {len(self.sizes) - len(self.taken)} more indices"

    def attribute(self, name: str) -> Any:
        shape = self.sizes[len(self.taken) :]
        known = {"shape": shape, "ndim": len(shape), "dtype": getattr(torch, self.format.name)}
        if name not in known:
            raise Mistake(f"in a kernel a tensor has shape, ndim and dtype, but no {name}")
        return known[name]

    def _indices(self, index: Any) -> tuple[Any, ...]:
        indices = list(self.taken)
        for item in _flat(index):
            if (axis := len(indices)) == len(self.sizes):
                raise Mistake(f"{self.name} has {axis} axes, got {len(self.taken) + len(_flat(index))} indices")
            if isinstance(item, Lanes) and (axis != len(self.sizes) - 1 or self.format.kind is not float):
                raise Mistake("only the last axis of a tensor of floats can be sliced")
            if isinstance(item, Lanes | Span):
                indices.append(item._replace(start=values.integer("the start of a slice", item.start)))
                continue
            item, size = values.integer("an index", item), self.sizes[axis]
            if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
                raise Mistake(self._complaint(axis).format(index=item, size=size))
            indices.append(values.add(size, item) if isinstance(item, int) and item < 0 else item)
        return tuple(indices)

    def _complaint(self, axis: int) -> str:
        return f"index {{index}} is out of bounds for axis {axis} of {self.name}, which has size {{size}}"

    def _in_bounds(self, builder: Builder, axis: int, index: Any) -> Any:
        if not isinstance(index, Span):
            return builder.in_bounds(index, self.sizes[axis], self._complaint(axis))
        complaint = f"index {{index}} is out of bounds for axis {axis} of {self.name}, as a slice cannot start below 0"
        return builder.in_bounds(values.extreme("min", index.start, 0), 1, complaint)

    def _offset(self, indices: tuple[Any, ...]) -> Expr:
        terms = [values.multiply(index, step) for index, step in zip(indices, self.strides, strict=True)]
        return values.convert(int, functools.reduce(values.add, terms, 0))

    def reach(self, builder: Builder, index: Any, use: Use) -> Reached:
        """The checked place of an element that is about to be used, or of a box of them if some indices are `Span`s.

        Every access to a tensor starts here, just before it is made. That is how `check` learns who touches what.
        """
        if len(indices := self._indices(index)) < len(self.sizes):
            raise Mistake(f"{self.name} has {len(self.sizes)} axes, got {len(indices)} indices")
        builder.require_worker(f"{'reading' if use is Use.READ else 'writing'} an element")
        builder.count_access()
        indices = tuple(_read_once(builder, item) for item in indices)
        is_inside = values.both(*(self._in_bounds(builder, axis, item) for axis, item in enumerate(indices)))
        self.note(builder, indices, use, is_inside)
        starts = tuple(item.start if isinstance(item, Span) else item for item in indices)
        counts = (
            _clipped(item, size) for item, size in zip(indices, self.sizes, strict=True) if isinstance(item, Span)
        )
        return Reached(is_inside, TensorElement(self.memory, (self._offset(starts),)), tuple(counts))

    def note(self, builder: Builder, indices: tuple[Any, ...], use: Use, is_inside: Any) -> None:
        """Records an access that is made if `is_inside`. A span counts only where it lies inside its axis."""
        builder.writes += use is not Use.READ
        if self.is_argument and use is not Use.WRITE:
            builder.read.add(self.name)
        if self.is_argument and use is not Use.READ:
            builder.written.add(self.name)
        if not (self.is_argument or (self.is_shared and builder.members is not None)):
            return
        with builder.block() as watching:
            if builder.is_checked:
                self._watch(builder, indices, use, is_inside)
        races.record(builder, self, indices, use, watching)

    def _watch(self, builder: Builder, indices: tuple[Any, ...], use: Use, is_inside: Any) -> None:
        is_first = values.less(builder.thread(), 1) if builder.place is Place.TEAM else True
        with builder.when(values.both(is_first, is_inside)), ExitStack() as loops:
            element = list(indices)
            for axis, item in enumerate(indices):
                if isinstance(item, Span):
                    first = values.extreme("max", item.start, 0)
                    end = values.extreme("min", values.add(item.start, item.extent), self.sizes[axis])
                    count = values.subtract(values.extreme("max", end, first), first)
                    element[axis] = values.add(first, loops.enter_context(builder.loop(Var("item", i64), count)))
            races.touch(builder, self, self._offset(tuple(element)), use)

    @contextmanager
    def atomic_place(self, builder: Builder, index: Any) -> Iterator[Expr]:
        """Gives the element's address to a block that a bad index skips."""
        reached = self.reach(builder, index, Use.ATOMIC)
        with builder.when(reached.is_inside):
            yield Address(reached.element)

    def load(self, builder: Builder, index: Any) -> Any:
        if len(indices := self._indices(index)) < len(self.sizes):
            return dataclasses.replace(self, taken=builder.settled("index", indices))
        if indices and isinstance(indices[-1], Lanes):
            return self._load_lanes(builder, indices)
        is_inside, element, _ = self._whole.reach(builder, indices, Use.READ)
        value = self.format.decode(element, builder.target)
        if builder.is_within(indices, self.sizes):
            return builder.hoisted(value)
        return value if is_inside is True else values.select(is_inside, value, False)

    def store(self, builder: Builder, index: Any, value: Any) -> None:
        indices = self._indices(index)
        if builder.place is Place.TEAM:  # every thread has read the old value before one of them writes
            value, indices = builder.settled("value", (value, indices))
        with by_one_thread(builder):
            if indices and isinstance(indices[-1], Lanes):
                self._store_lanes(builder, indices, value)
            else:
                is_inside, element, _ = self._whole.reach(builder, indices, Use.WRITE)
                with builder.when(is_inside):
                    self._assign(builder, element, value)

    @property
    def _whole(self) -> "View":
        return dataclasses.replace(self, taken=())

    def _assign(self, builder: Builder, element: TensorElement, value: Any) -> None:
        if values.kind(value) is float and self.format.kind is not float:
            raise Mistake(f"{self.name} holds {self.format.name}, and would cut this float short; convert it first")
        builder.emit(BufferStoreStmt(self.memory, element.indices, self.format.encode(value, builder.target)))

    def _reach_lanes(self, builder: Builder, indices: tuple[Any, ...], use: Use) -> tuple[TensorElement, Any]:
        """The first element, and how many may be touched."""
        span = Span(indices[-1].start, builder.lanes)
        is_inside, element, (count,) = self._whole.reach(builder, (*indices[:-1], span), use)
        return element, count if is_inside is True else values.select(is_inside, count, 0)

    def _lane(self, first: TensorElement, lane: Any) -> TensorElement:
        return TensorElement(self.memory, (values.add(first.indices[0], values.multiply(lane, self.strides[-1])),))

    def _is_dense(self) -> bool:
        return isinstance(self.strides[-1], int) and self.strides[-1] == 1

    def _load_lanes(self, builder: Builder, indices: tuple[Any, ...]) -> Any:
        (first, count), form = self._reach_lanes(builder, indices, Use.READ), self.format
        if builder.lanes == 1:
            if isinstance(is_there := values.less(0, count), Expr):
                return values.select(is_there, form.decode(first, builder.target), 0.0)
            return form.decode(first, builder.target) if is_there else 0.0
        if self._is_dense():
            return form.load_vector(Address(first), _as_i32(count), builder.target)
        gathered = new_array(builder, "gathered", float, (builder.lanes,), fill=0.0)
        with builder.loop(Var("lane", values.TYPES[int]), builder.settled("count", count)) as lane:
            gathered.store(builder, lane, form.decode(self._lane(first, lane), builder.target))
        return gathered.load(builder, Lanes(0))

    def _store_lanes(self, builder: Builder, indices: tuple[Any, ...], value: Any) -> None:
        first, count = self._reach_lanes(builder, indices, Use.WRITE)
        if builder.lanes == 1:
            with builder.when(values.less(0, count)):
                self._assign(builder, first, value)
        elif self._is_dense():
            address, vector = Address(first), values.convert(values.Vector, value)
            builder.emit(EvaluateStmt(self.format.store_vector(address, vector, _as_i32(count), builder.target)))
        else:
            scattered = new_array(builder, "scattered", float, (builder.lanes,))
            scattered.store(builder, Lanes(0), value)
            with builder.loop(Var("lane", values.TYPES[int]), builder.settled("count", count)) as lane:
                self._assign(builder, self._lane(first, lane), scattered.load(builder, lane))


def _read_once(builder: Builder, index: Any) -> Any:
    """Another worker could change an index in memory between its test and its use."""
    if isinstance(index, Span):
        return index._replace(start=_read_once(builder, index.start))
    has_load = any(isinstance(node, TensorElement) for node in trees.nodes(index))
    return builder.declare("index", index) if has_load else index


def _clipped(span: Span, size: Any) -> Any:
    return values.extreme("max", values.extreme("min", values.subtract(size, span.start), span.extent), 0)


def _as_i32(count: Any) -> Expr:
    return Cast(values.convert(int, count), i32)


@contextmanager
def by_one_thread(builder: Builder) -> Iterator[None]:
    if builder.place is not Place.TEAM:
        yield
        return
    builder.barrier()
    with builder.when(values.less(builder.thread(), 1)), builder.at(Place.MEMBER):
        yield
    builder.barrier()


def _shared_memory(builder: Builder, name: str, form: Format, count: int) -> Var:
    stage, memory = builder.stages[-1], Var(name, ~form.item)
    start = Address(TensorElement(Var(None, ~u8, name="dynamic_shared"), (values.convert(int, stage.shared_bytes),)))
    builder.emit(DeclareStmt(memory, Cast(start, memory.type)))
    stage.shared_bytes += ceil_div(count * form.item.nbytes, 16) * 16
    if stage.shared_bytes > (most := builder.target.shared_bytes):
        raise Mistake(f"a block has {most} bytes of shared memory on {builder.target}, and needs {stage.shared_bytes}")
    return memory


def _private_memory(builder: Builder, name: str, form: Format, count: int) -> Var:
    stage, memory = builder.stages[-1], Var(name, tensor_type(form.item, [count]))
    stage.private_bytes += count * form.item.nbytes
    if stage.private_bytes > (most := MOST_PRIVATE_BYTES[builder.target.kind]):
        raise Mistake(f"a worker's arrays may have {most} bytes on {builder.target}, and need {stage.private_bytes}")
    builder.emit(DeclareStmt(memory))
    if builder.is_checked:  # so that reading what nothing wrote gives NaN
        builder.emit(BlackBoxStmt("script::poison({}, sizeof {});", memory, memory))
    return memory


def _fill(builder: Builder, array: View, count: int, fill: Any) -> None:
    flat, counter = dataclasses.replace(array, sizes=(count,), strides=(1,)), Var("i", values.TYPES[int])
    fill = builder.settled("fill", fill)
    if builder.lanes > 1 and array.format is FORMATS["float32"] and not count % builder.lanes:
        # g++ keeps a tile in registers only if every access to it has the same width.
        with builder.loop(counter, count // builder.lanes):
            flat.store(builder, Lanes(values.multiply(counter, builder.lanes)), fill)
    else:
        with by_one_thread(builder), builder.loop(counter, count):
            flat.store(builder, counter, fill)


def new_array(builder: Builder, name: str, dtype: Any, shape: Any, fill: Any = None, is_shared: bool = False) -> View:
    builder.require_worker("an array")
    form, sizes = format_of(dtype), tuple(values.constant_integer("an array's size", size) for size in _flat(shape))
    count, strides = math.prod(sizes), tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    is_shared = is_shared or builder.place is Place.TEAM
    memory = (_shared_memory if is_shared else _private_memory)(builder, name, form, count)
    array = View(name, memory, form, sizes, strides, is_shared=is_shared or builder.place is Place.WORKER)
    if fill is not None:
        _fill(builder, array, count, fill)
    return array
