"""Decides who is told that the card is a Gaudi. Torch and other libraries must get the truth."""

import dis
import functools
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hpex_hidet._runtime import origin

PROGRAM = "__main__"
"""In the allowlist, this stands for all of the launched program's own code."""

allowlist = [
    name.strip()
    for name in os.environ.get("HPEX_HIDET_GAUDI_CALLERS", f"{PROGRAM},optimum.habana").split(",")
    if name.strip()
]

card_names = {"hpu"}
"""The device types that the program may call the card. `gpu_migration` adds "cuda"."""

_LOAD_ATTR = dis.opmap["LOAD_ATTR"]
_ATTRIBUTES = "type", "index", "is_cpu", "is_cuda"


def _is_within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _is_program(module: str, file: str) -> bool:
    """Whether code is the script, the package run with `-m`, or in a file that is not installed."""
    launched = (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]
    if module in ("__main__", "__mp_main__") or (launched and _is_within(module, launched)):
        return launched not in origin.LIBRARIES
    return not origin.is_library(module, file)


@functools.lru_cache(maxsize=4096)
def _is_allowed(module: str | None, file: str | None) -> bool:
    if not isinstance(module, str):  # generated code, such as an FX graph's
        return False
    return any(
        _is_program(module, file or "") if entry == PROGRAM else _is_within(module, entry) for entry in allowlist
    )


def sees_a_gaudi(module_globals: dict[str, Any]) -> bool:
    return _is_allowed(module_globals.get("__name__"), module_globals.get("__file__"))


def is_ours_or_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "hpex_hidet")


class Question(NamedTuple):
    """A place in the program that asks about the device."""

    compared_with: frozenset[str]
    """The device types that the line names next, as in `device.type == "cpu"` or `device.type in ("cuda", "hpu")`."""


def _question(asking: Any, later: Iterable[Any]) -> Question:
    """Takes instructions, as `dis` and dynamo both describe them."""
    line = asking.positions and asking.positions.lineno
    for step in later:
        if step.positions and step.positions.lineno == line:
            if step.opname == "LOAD_ATTR" and step.argval == "type":
                break
            if step.opname == "LOAD_CONST":
                constants = step.argval if isinstance(step.argval, (tuple, frozenset)) else [step.argval]
                if types := frozenset(name for name in ("cpu", "cuda", "hpu") if name in constants):
                    return Question(types)
    return Question(frozenset())


@functools.lru_cache(maxsize=4096)
def _question_at(code: CodeType, offset: int) -> Question:
    steps = list(dis.get_instructions(code))
    asking = max(index for index, step in enumerate(steps) if step.offset <= offset)
    return _question(steps[asking], steps[asking + 1 :])


def _is_go_between(code: CodeType) -> bool:
    """Eager code has had its answer before it gets to these."""
    return "torch/_dynamo/polyfills/" in code.co_filename or code.co_name == "__torch_function__"


def traced_question() -> Question | None:
    """The question in the code that `torch.compile` is tracing, which must take the branches of eager code."""
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    if tracer is None:
        return None
    tracer = tracer.output.current_tx
    while _is_go_between(tracer.f_code) and tracer.parent:
        tracer = tracer.parent
    if not sees_a_gaudi(tracer.f_globals):
        return None
    return _question(tracer.current_instruction, tracer.instructions[tracer.instruction_pointer :])


def question(frame: FrameType, name: str) -> Question | None:
    """The question, if `frame` asks for the attribute `name` as code that sees a Gaudi or on behalf of it."""
    module_globals, code = frame.f_globals, frame.f_code
    if sees_a_gaudi(module_globals):
        return _question_at(code, frame.f_lasti)
    if "torch/_dynamo/variables/" not in code.co_filename:
        return None
    # Dynamo names what it asks for itself. For traced code it goes through `getattr`, or calls a variable.
    for_itself = code.co_code[frame.f_lasti] == _LOAD_ATTR if name in _ATTRIBUTES else name in code.co_names
    return None if for_itself else traced_question()
