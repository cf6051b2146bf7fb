"""Binds a listing to native calls, so that it replays on the CPU with no Python between its ops.

It is described in nested sequences. Each struct of `replay.h` reads the fields of its namesake, in order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import catalog
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import FixedLaunch
from hpex_hidet.hpu.graphs._listing import Held, Instruction, Listing, Register, View
from hpex_hidet.hpu.graphs._native import foreign, tiny_ops
from hpex_hidet.hpu.graphs._native.library import library, warn_of_absence
from hpex_hidet.hpu.graphs._tape import Layout, leaves, untracked

NativeReplay = Callable[[Sequence[Tensor]], list[Tensor] | None]

_NONE = -1
_LARGEST_SPARE = 64 << 10  # bytes. A larger tensor takes long enough to fill that its allocation does not count
_FIXERS = tiny_ops.FIXERS | {foreign.OP: foreign.fixed_launch}


class Operand(NamedTuple):
    register: int
    held: Tensor | None
    layout: Layout | None
    """None for the tensor as it is."""


class Place(NamedTuple):
    """Among a call's arguments or results."""

    position: int
    item: int = _NONE
    """Of a list."""


class Call(NamedTuple):
    """Through the dispatcher."""

    name: str
    overload: str
    arguments: list[tuple[int, Any]]
    """By position. The rest have their defaults."""
    operands: list[tuple[Place, Operand]]
    results: list[tuple[Place, int]]
    written: list[int]
    grad_mode: bool
    checks_shapes: bool
    gives_storage: bool


class Allocation(NamedTuple):
    register: int
    like: Tensor
    """For its allocator, which in Gaudi mode is its side."""
    spare: int
    """A register whose last use is over, and whose tensor is just like this one."""
    is_zeroed: bool


class Pointer(NamedTuple):
    word: int
    register: int
    held: Tensor | None
    first_byte: int
    end_byte: int
    misalignment: int


class Launch(NamedTuple):
    address: int
    may_decline: bool
    packed: bytes
    allocations: list[Allocation]
    pointers: list[Pointer]


def _operand(value: View | Held) -> Operand:
    if isinstance(value, Held):
        return Operand(_NONE, value.tensor, Layout.of(value.tensor) if value.is_resized else None)
    return Operand(value.register.number, None, None if value.is_whole else value.layout)


def _places(kind: Any, values: Sequence[tuple[int, Any]]) -> Iterator[tuple[Place, Any]]:
    for position, value in values:
        if isinstance(value, kind):
            yield Place(position), value
        elif isinstance(value, list):
            yield from ((Place(position, item), each) for item, each in enumerate(value) if isinstance(each, kind))


def _blanked(value: Any, blank: Tensor) -> Any:
    if isinstance(value, list):
        return [blank if isinstance(item, View | Held) else item for item in value]
    return blank if isinstance(value, View | Held) else value


def _call(instruction: Instruction, blank: Tensor) -> Call:
    schema, given = instruction.op._schema, list(enumerate(instruction.args))
    if kwargs := instruction.kwargs:
        given += [
            (position, kwargs[each.name]) for position, each in enumerate(schema.arguments) if each.name in kwargs
        ]
    results = instruction.results if len(schema.returns) > 1 else [instruction.results]
    return Call(
        schema.name,
        schema.overload_name,
        [(position, _blanked(value, blank)) for position, value in given],
        [(place, _operand(value)) for place, value in _places(View | Held, given)],
        [(place, register.number) for place, register in _places(Register, list(enumerate(results)))],
        [register.number for register in instruction.written],
        instruction.grad_mode,
        instruction.checks_shapes,
        instruction.gives_storage,
    )


class _Describer:
    def __init__(self, listing: Listing) -> None:
        self.registers = list(listing.registers)
        self._outputs = {view.register for view in leaves(View, listing.outputs)}
        self._blank = torch.empty(0, device="cpu")
        self._memory: dict[torch.device, torch.UntypedStorage] = {}
        self._reusable: set[Register] = set()
        self._spares: dict[tuple[Layout, torch.device], list[int]] = defaultdict(list)

    def _stand_in(self, value: Any) -> Any:
        """An argument with the right geometry and side. Nothing reads its values."""
        if isinstance(value, list):
            return list(map(self._stand_in, value))
        if isinstance(value, Held):
            return value.tensor.detach()  # so that an operand that comes twice is two objects
        if not isinstance(value, View):
            return value
        device, size = value.register.device, value.layout.end_byte
        if device not in self._memory or self._memory[device].nbytes() < size:
            self._memory[device] = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        return value.layout.over(self._memory[device])

    def _allocation(self, register: Register, like: Tensor, is_zeroed: bool) -> Allocation:
        spare = _NONE
        if register not in self._outputs and register.layout.end_byte <= _LARGEST_SPARE:
            self._reusable.add(register)
            spare = spares.pop() if (spares := self._spares[register.layout, register.device]) else _NONE
        return Allocation(register.number, like.new_empty(0), spare, is_zeroed)

    def _launch(self, instruction: Instruction, freed: list[Register]) -> Launch | None:
        op, args = instruction.op, instruction.args
        ours = catalog.definitions.get(op._opname) if op.namespace == "hpex_hidet" else None
        if not (fix := ours.fixed_launch if isinstance(ours, Op) else _FIXERS.get(op)) or instruction.kwargs:
            return None
        stand_ins, made = tuple(map(self._stand_in, args)), list(leaves(Register, instruction.results))
        if any(t.is_conj() or t.is_neg() for t in leaves(Tensor, stand_ins)) or not (fixed := fix(stand_ins)):
            return None
        if [register.layout for register in made] != list(map(Layout.of, fixed.results)):
            return None
        new = list(zip(made, fixed.results, strict=True))
        if fixed.scratch is not None:
            self.registers.append(
                scratch := Register(len(self.registers), Layout.of(fixed.scratch), fixed.scratch.device)
            )
            new.append((scratch, fixed.scratch))
            freed.append(scratch)
        sources = dict(zip(map(id, leaves(Tensor, stand_ins)), leaves(View | Held | Tensor, args), strict=True))
        sources |= {id(tensor): View(register, register.layout, True) for register, tensor in new}
        allocations = [self._allocation(register, tensor, tensor is fixed.zeroed) for register, tensor in new]
        return Launch(fixed.address, fixed.may_decline, fixed.packed, allocations, list(_pointers(fixed, sources)))

    def step(self, instruction: Instruction) -> tuple[Launch | None, Call, list[int]]:
        """The call is made only if there is no launch, or if that declines. Then come the registers to clear."""
        launch = self._launch(instruction, freed := list(instruction.freed))
        for register in self._reusable.intersection(freed):
            self._spares[register.layout, register.device].append(register.number)
        cleared = [register.number for register in freed if register not in self._reusable]
        return launch, _call(instruction, self._blank), cleared


def _pointers(fixed: FixedLaunch, sources: dict[int, View | Held]) -> Iterator[Pointer]:
    for word, tensor in enumerate(fixed.tensors):
        if tensor is not None and tensor.numel():
            (register, held, _), layout = _operand(sources[id(tensor)]), Layout.of(tensor)
            yield Pointer(word, register, held, layout.first_byte, layout.end_byte, tensor.data_ptr() % 16)


def described(listing: Listing) -> tuple[Any, ...]:
    describer = _Describer(listing)
    steps = list(map(describer.step, listing.instructions))
    layouts, outputs = [register.layout for register in describer.registers], list(map(_operand, listing.outputs))
    return layouts, len(listing.inputs), steps, outputs


def bound(listing: Listing) -> NativeReplay | None:
    """To the launches that our ops have planned by now. None if only Python can make one of its calls."""
    if not (native := library()):
        warn_of_absence()
        return None
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), untracked():
        return native.bind_replay(described(listing))
