"""Inline PTX as calls to the emulator, one instruction at a time. An instruction with no model is an error."""

import re
from collections.abc import Sequence

from hpex_hidet._runtime.lowering import hopper_ptx  # noqa: F401  # adds its models
from hpex_hidet._runtime.lowering.ptx_models import MODELS


def _instruction_to_cpp(instruction: str, arguments: Sequence[str]) -> str:
    opcode, _, rest = instruction.strip().partition(" ")
    if opcode == ".reg":
        return f"bool {rest.removeprefix('.pred ')};"
    operands = [
        [f"({arguments[int(item[1:])]})" if item[0] == "%" else item for item in re.findall(r"[^][{},\s]+", group)]
        for group in re.findall(r"\{.*?\}\]?|[^,\s]+", rest.replace("_|", ""))
    ]
    for pattern, model in MODELS.items():
        if match := re.fullmatch(pattern, opcode):
            return f"{{ {model(match, operands)} }}"
    raise NotImplementedError(f"the emulator has no model of the PTX instruction {opcode}")


def ptx_to_cpp(template: str, arguments: Sequence[str]) -> str:
    """`arguments` are the C++ expressions that stand for %0, %1 and so on."""
    if scope := re.fullmatch(r"\{(.*)\}", template):
        return f"{{ {ptx_to_cpp(scope[1], arguments)} }}"
    return " ".join(_instruction_to_cpp(part, arguments) for part in template.split(";") if part.strip())
