"""Turns a tape into a straight-line Python function, which frees each tensor after its last use."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs._tape import Layout, Ref, Slot, Step, leaves, untracked


def _check_shape(op: object, tensor: Tensor, size: tuple[int, ...]) -> None:
    if tensor.shape != size:
        raise RuntimeError(f"the replay stopped at {op}: it gave shape {list(tensor.shape)}, captured as {list(size)}")


class _Source:
    def __init__(self, inputs: Sequence[Ref]) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"set_grad_mode": torch._C._set_grad_enabled, "check_shape": _check_shape}
        self._bases = {ref.slot: (f"input{number}", ref.layout) for number, ref in enumerate(inputs)}
        self.parameters = [name for name, _ in self._bases.values()]
        self._held: dict[Ref, str] = {}
        self._grad_mode: bool | None = None

    def _constant(self, value: object) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _view(self, ref: Ref) -> str:
        if ref.slot not in self._bases:
            assert ref.slot.held is not None
            if ref not in self._held:
                self._held[ref] = self._constant(ref.layout.over(ref.slot.held))
            return f"{self._held[ref]}.detach()" if ref.is_resized else self._held[ref]
        (name, base), layout = self._bases[ref.slot], ref.layout
        if layout == base and not ref.is_resized:
            return name
        if not layout.reads_like(base):
            return f"{self._constant(layout.beside)}({name}, {self._constant(base)})"
        offset = "" if layout.offset == base.offset else f", {name}.storage_offset() + {layout.offset - base.offset}"
        return f"{name}.as_strided({layout.size}, {layout.stride}{offset})"

    def expression(self, value: Any) -> str:
        if isinstance(value, Ref):
            return self._view(value)
        if isinstance(value, list) and any(leaves(Ref, value)):
            return f"[{', '.join(map(self.expression, value))}]"
        return self._constant(value)

    def _target(self, results: Any) -> str:
        if isinstance(results, Slot):
            self._bases[results] = f"value{len(self._bases)}", results.layout
            return self._bases[results][0]
        return f"[{', '.join(map(self._target, results))}]" if any(leaves(Slot, results)) else "_"

    def add(self, step: Step, last_used: Sequence[Slot]) -> None:
        if step.grad_mode != self._grad_mode:
            self._grad_mode = step.grad_mode
            self.lines.append(f"set_grad_mode({step.grad_mode})")
        keywords = [f"**{{{name!r}: {self.expression(value)}}}" for name, value in step.kwargs.items()]
        arguments = ", ".join([*map(self.expression, step.args), *keywords])
        call, target = f"{self._constant(getattr(step.op, '_op', step.op))}({arguments})", self._target(step.results)
        self.lines.append(call if target == "_" else f"{target} = {call}")
        for slot in leaves(Slot, step.results) if step.checks_shapes else ():
            self.lines.append(f"check_shape({str(step.op)!r}, {self._bases[slot][0]}, {slot.layout.size})")
        if last_used:
            self.lines.append(f"del {', '.join(self._bases[slot][0] for slot in last_used)}")


def _last_uses(steps: Sequence[Step], outputs: Sequence[Slot]) -> dict[int, list[Slot]]:
    last: dict[Slot, int] = {}
    for number, step in enumerate(steps):
        last |= dict.fromkeys([*(ref.slot for ref in step.operands()), *leaves(Slot, step.results)], number)
    by_step, kept = defaultdict(list), set(outputs)
    for slot, number in last.items():
        if slot.held is None and slot not in kept:
            by_step[number].append(slot)
    return by_step


def _peak_bytes(steps: Sequence[Step], last_uses: dict[int, list[Slot]]) -> int:
    """Of the tensors that a replay makes, without what the ops allocate for themselves."""
    live = peak = 0
    for number, step in enumerate(steps):
        live += sum(slot.layout.end_byte for slot in leaves(Slot, step.results))
        peak = max(peak, live)
        live -= sum(slot.layout.end_byte for slot in last_uses[number])
    return peak


class Program:
    """Takes a tensor for each of `inputs`, laid out alike but at any offset, and returns one for each of `outputs`.

    Of the recording it keeps only the outside storages that are not inputs.
    """

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Ref] = (), outputs: Sequence[Slot] = ()) -> None:
        source, last_uses = _Source(inputs), _last_uses(steps, outputs)
        for number, step in enumerate(steps):
            source.add(step, last_uses[number])
        returned = ", ".join(source.expression(Ref(slot, slot.layout)) for slot in outputs)
        text = "\n    ".join([f"def replay({', '.join(source.parameters)}):", *source.lines, f"return [{returned}]"])
        exec(compile(text, "<hpu graph>", "exec"), source.constants)
        self._replay: Callable[..., list[Tensor]] = source.constants.pop("replay")
        self.peak_bytes = _peak_bytes(steps, last_uses)
        self.written = [number for number, ref in enumerate(inputs) if ref.slot.is_written]
        self.input_devices = [ref.slot.device for ref in inputs]
        self.devices = {ref.slot.device for step in steps for ref in step.operands()}
        self.devices |= {slot.device for step in steps for slot in leaves(Slot, step.results)}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        grad_mode = torch.is_grad_enabled()
        try:
            # The tape holds what autocast and autograd made of the ops, so neither may act again.
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), untracked():
                return self._replay(*inputs)
        finally:
            torch._C._set_grad_enabled(grad_mode)


def flat(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return tensor.as_strided(Layout.flat(tensor.untyped_storage(), tensor.dtype).size, (1,), 0)


def spans(inputs: Sequence[Ref], steps: Sequence[Step]) -> list[int]:
    """How many elements the steps use of each input's storage, counted from the input's first."""
    ends = {ref.slot: ref.layout.end_byte for ref in inputs}
    for step in steps:
        for ref in step.operands():
            if ref.slot in ends:
                ends[ref.slot] = max(ends[ref.slot], ref.layout.end_byte)
    return [-(-(ends[ref.slot] - ref.layout.first_byte) // ref.layout.dtype.itemsize) for ref in inputs]
