"""The names by which a piece of code can reach a value."""

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_SPELT_OUT = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_\w+ (LOAD_ATTR )*)?(PRECALL|CALL)")
_REFLECTION = {"vars", "attrgetter", "__dict__", "__getattribute__", "asdict", "astuple"}


class Names(NamedTuple):
    variables: frozenset[str]
    attributes: frozenset[str]
    """With its strings, which `getattr` may be given."""
    imports: frozenset[str]
    computes_attributes: bool
    """Whether it may read attributes that it does not spell out."""
    computes_variables: bool


def _kind(instruction: dis.Instruction) -> str:
    """From Python 3.12, a method is loaded by `LOAD_ATTR` too."""
    return "LOAD_METHOD" if instruction.opname == "LOAD_ATTR" and "NULL" in instruction.argrepr else instruction.opname


def _spells_out(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after `getattr` pass it a dotted name, a string and at most a simple default."""
    return bool(_SPELT_OUT.match(" ".join(_kind(each) for each in following if each.opname != "EXTENDED_ARG")))


@functools.lru_cache(4096)
def read_names(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))
    variables = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    attributes = {each.argval for each in instructions if each.opname in _ATTRIBUTE_LOADS}
    imports = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    getattrs = [n for n, each in enumerate(instructions) if (each.opname, each.argval) == ("LOAD_GLOBAL", "getattr")]
    computes = not _REFLECTION.isdisjoint(variables | attributes)
    computes |= not all(_spells_out(instructions[number + 1 : number + 16]) for number in getattrs)
    if getattrs or "hasattr" in variables:
        attributes |= {constant for constant in code.co_consts if isinstance(constant, str)}
    inner = [read_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Names(
        frozenset(variables).union(*(each.variables for each in inner)),
        frozenset(attributes).union(*(each.attributes for each in inner)),
        frozenset(imports).union(*(each.imports for each in inner)),
        computes or any(each.computes_attributes for each in inner),
        not variables.isdisjoint(("globals", "eval")) or any(each.computes_variables for each in inner),
    )
