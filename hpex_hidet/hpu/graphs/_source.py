"""Turns a listing into a straight-line Python function, whose every op goes through torch's dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs._listing import Held, Instruction, Listing, Register, View
from hpex_hidet.hpu.graphs._tape import leaves, untracked


def _check_shape(op: object, tensor: Tensor, size: tuple[int, ...]) -> None:
    if tensor.shape != size:
        raise RuntimeError(f"the replay stopped at {op}: it gave shape {list(tensor.shape)}, captured as {list(size)}")


def _name(register: Register) -> str:
    return f"value{register.number}"


def _target(results: Any) -> str:
    if isinstance(results, Register):
        return _name(results)
    return f"[{', '.join(map(_target, results))}]" if any(leaves(Register, results)) else "_"


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"set_grad_mode": torch._C._set_grad_enabled, "check_shape": _check_shape}
        self._grad_mode: bool | None = None

    def _constant(self, value: object) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _view(self, view: View) -> str:
        name, base, layout = _name(view.register), view.register.layout, view.layout
        if view.is_whole:
            return name
        if not layout.reads_like(base):
            return f"{self._constant(layout.beside)}({name}, {self._constant(base)})"
        offset = "" if layout.offset == base.offset else f", {name}.storage_offset() + {layout.offset - base.offset}"
        return f"{name}.as_strided({layout.size}, {layout.stride}{offset})"

    def expression(self, value: Any) -> str:
        if isinstance(value, View):
            return self._view(value)
        if isinstance(value, Held):
            return self._constant(value.tensor) + ".detach()" * value.is_resized
        if isinstance(value, list) and any(leaves(View | Held, value)):
            return f"[{', '.join(map(self.expression, value))}]"
        return self._constant(value)

    def add(self, instruction: Instruction) -> None:
        op, results = instruction.op, instruction.results
        if instruction.grad_mode != self._grad_mode:
            self._grad_mode = instruction.grad_mode
            self.lines.append(f"set_grad_mode({instruction.grad_mode})")
        keywords = [f"**{{{name!r}: {self.expression(value)}}}" for name, value in instruction.kwargs.items()]
        call = f"{self._constant(op._op)}({', '.join([*map(self.expression, instruction.args), *keywords])})"
        if instruction.gives_storage:
            call += f".as_strided({results.layout.size}, {results.layout.stride}, {results.layout.offset})"
        self.lines.append(call if (target := _target(results)) == "_" else f"{target} = {call}")
        for register in leaves(Register, results) if instruction.checks_shapes else ():
            self.lines.append(f"check_shape({str(op)!r}, {_name(register)}, {register.layout.size})")
        if instruction.freed:
            self.lines.append(f"del {', '.join(map(_name, instruction.freed))}")


def _run(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    grad_mode = torch.is_grad_enabled()
    try:
        # The tape holds what autocast and autograd made of the ops, so neither may act again.
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), untracked():
            return function(*inputs)
    finally:
        torch._C._set_grad_enabled(grad_mode)


def compiled(listing: Listing) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    source = _Source()
    for instruction in listing.instructions:
        source.add(instruction)
    parameters, returned = ", ".join(map(_name, listing.inputs)), ", ".join(map(source.expression, listing.outputs))
    text = "\n    ".join([f"def replay({parameters}):", *source.lines, f"return [{returned}]"])
    exec(compile(text, "<hpu graph>", "exec"), source.constants)
    return partial(_run, source.constants.pop("replay"))
