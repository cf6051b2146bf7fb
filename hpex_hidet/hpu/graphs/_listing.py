"""A tape with numbered registers in place of its slots, so that it keeps no recorded tensor alive."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from hpex_hidet.hpu.graphs._tape import Layout, Ref, Slot, Step, leaves


class Register(NamedTuple):
    """It holds an input, or a tensor from the op that makes it until its last use."""

    number: int
    layout: Layout
    device: torch.device


class View(NamedTuple):
    register: Register
    layout: Layout
    is_whole: bool
    """The register's own tensor will do."""


class Held(NamedTuple):
    """A tensor over a storage from outside the tape."""

    tensor: Tensor
    is_resized: bool


class Instruction(NamedTuple):
    """A `Step` with a `View` or a `Held` for each operand, and a `Register` for each result."""

    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    results: Any
    grad_mode: bool
    checks_shapes: bool
    gives_storage: bool
    written: list[Register]
    freed: list[Register]


def _last_uses(steps: Sequence[Step], outputs: Sequence[Ref]) -> dict[int, list[Slot]]:
    last: dict[Slot, int] = {}
    for number, step in enumerate(steps):
        last |= dict.fromkeys([*(ref.slot for ref in step.operands()), *leaves(Slot, step.results)], number)
    by_step, kept = defaultdict(list), {ref.slot for ref in outputs}
    for slot, number in last.items():
        if slot.held is None and slot not in kept:
            by_step[number].append(slot)
    return by_step


class _Numbering:
    def __init__(self) -> None:
        self.registers: dict[Slot, Register] = {}
        self._held: dict[Ref, Held] = {}

    def add(self, slot: Slot, layout: Layout) -> Register:
        return self.registers.setdefault(slot, Register(len(self.registers), layout, slot.device))

    def operand(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.operand, value))
        if not isinstance(value, Ref):
            return value
        if register := self.registers.get(value.slot):
            return View(register, value.layout, value.layout == register.layout and not value.is_resized)
        if value not in self._held:
            assert value.slot.held is not None
            self._held[value] = Held(value.layout.over(value.slot.held), value.is_resized)
        return self._held[value]

    def _results(self, results: Any) -> Any:
        if isinstance(results, Slot):
            return self.add(results, results.layout)
        return results and list(map(self._results, results))

    def instruction(self, step: Step, last_used: Sequence[Slot]) -> Instruction:
        args, kwargs = self.operand([*step.args]), {name: self.operand(value) for name, value in step.kwargs.items()}
        results, flags = self._results(step.results), (step.grad_mode, step.checks_shapes, step.gives_storage)
        written = [self.registers[slot] for slot in step.written if slot in self.registers]
        return Instruction(step.op, args, kwargs, results, *flags, written, [self.registers[s] for s in last_used])


class Listing:
    def __init__(self, steps: Sequence[Step], inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        numbering, last_uses = _Numbering(), _last_uses(steps, outputs)
        self.inputs = [numbering.add(ref.slot, ref.layout) for ref in inputs]
        self.instructions = [numbering.instruction(step, last_uses[number]) for number, step in enumerate(steps)]
        self.outputs: list[View | Held] = list(map(numbering.operand, outputs))
        self.registers = list(numbering.registers.values())
        self.devices = {ref.slot.device for step in steps for ref in step.operands()}
        self.devices |= {slot.device for step in steps for slot in leaves(Slot, step.results)}

    def peak_bytes(self) -> int:
        """Of the tensors that a replay makes, without what the ops allocate for themselves."""
        live = peak = 0
        for instruction in self.instructions:
            live += sum(register.layout.end_byte for register in leaves(Register, instruction.results))
            peak = max(peak, live)
            live -= sum(register.layout.end_byte for register in instruction.freed)
        return peak
