"""A CUDA stage's machine code, from nvdisasm, and the instructions that its main loop runs."""

import functools
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

_PACKAGE = "nvidia-cuda-nvdisasm"
_HOW_TO_INSTALL = f"Run `pip install --upgrade {_PACKAGE}`, or put a CUDA toolkit's nvdisasm on the PATH."

_FUNCTION = re.compile(r"^\.text\.(\S+):\n(.*?)(?=^//-----|\Z)", re.DOTALL | re.MULTILINE)
_LABEL = re.compile(r"\.L_x_\d+")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)\s*(.*?)\s*;")
_CONDITION = re.compile(r"!?U?P\d|UR\d|~")  # as a branch's first operand
_BRANCHES, _ENDS = {"BRA", "BRX"}, {"EXIT", "RET"}
_GLOBAL_ACCESS = re.compile(r"LDG?|STG?|LDGSTS|REDG?|ATOMG?|UTMA(LD|ST|RED)G|UBLK(CP|RED)")


class DisassemblyError(RuntimeError):
    """nvdisasm is missing or failed."""


@dataclass(frozen=True)
class InstructionCounts:
    """What a warp runs in one turn of a stage's main loop, or in all of a stage that has none."""

    is_loop: bool
    instructions: int
    products: int
    """Those of the instructions that run on the tensor cores."""
    opcodes: Mapping[str, int]
    """The commonest first."""


class Instruction(NamedTuple):
    opcode: str
    """With its modifiers, as in `LDG.E.128`."""
    operands: str
    successors: Sequence[int]
    """The positions of the instructions that may run next."""

    @property
    def family(self) -> str:
        return "MOV" if self.opcode.startswith("IMAD.MOV") else self.opcode.partition(".")[0]


Path = Sequence[Instruction]
Work = Sequence[Callable[[Path], int]]
"""What a stage is for, as ways to measure a path. The first matters most."""


def _products(path: Path) -> int:
    """A product into the zero register only closes a group of `wgmma`."""
    return sum(step.family.endswith("MMA") and not step.operands.startswith("RZ") for step in path)


def _global_accesses(path: Path) -> int:
    return sum(_GLOBAL_ACCESS.fullmatch(step.family) is not None for step in path)


def _arithmetic(path: Path) -> int:
    return sum(step.family in ("FADD", "FMUL", "FFMA") for step in path)


def _nvdisasm() -> str:
    """The wheel's comes first, as a toolkit's may be older than NVRTC."""
    files = (file for wheel in metadata.distributions(name=_PACKAGE) for file in wheel.files or ())
    found = next((str(file.locate()) for file in files if file.name == "nvdisasm"), None) or shutil.which("nvdisasm")
    if found is None:
        raise DisassemblyError(f"Machine code needs nvdisasm. {_HOW_TO_INSTALL}")
    return found


@functools.lru_cache(32)
def disassemble(cubin: bytes) -> dict[str, str]:
    """The text of each stage, by name."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [_nvdisasm(), "--print-code", file.name]
        try:
            return dict(_FUNCTION.findall(subprocess.run(command, capture_output=True, text=True, check=True).stdout))
        except (OSError, subprocess.CalledProcessError) as error:
            cause = str(getattr(error, "stderr", None) or error).strip()
            raise DisassemblyError(f"{command[0]} cannot read the program ({cause}). {_HOW_TO_INSTALL}") from None


def parse(text: str) -> list[Instruction]:
    lines: list[tuple[str, ...]] = []
    positions = {}
    for line in text.splitlines():
        if label := _LABEL.match(line):
            positions[label[0]] = len(lines)
        elif instruction := _INSTRUCTION.match(line):
            lines.append(instruction.groups())

    def successors(position: int, guard: str | None, opcode: str, operands: str) -> Iterator[int]:
        family = opcode.partition(".")[0]
        if family not in _BRANCHES | _ENDS or guard or (family == "BRA" and _CONDITION.match(operands)):
            yield position + 1
        if family in _BRANCHES:
            yield from (positions[label] for label in _LABEL.findall(operands))

    return [Instruction(line[1], line[2], [*successors(position, *line)]) for position, line in enumerate(lines)]


def _merit(path: Path, work: Work) -> tuple[int, ...]:
    """The usual path does all of the work, and skips the rest: edges, slow divisions, and waiting again."""
    return *(measure(path) for measure in work), -len(path)


def _usual_path(code: Path, work: Work, start: int, ends: Sequence[int]) -> list[int]:
    """The positions from `start` to one of `ends`, by forward branches. It is empty if there is no such way."""
    best: dict[int, tuple[tuple[int, ...], int | None]] = {start: (_merit([code[start]], work), None)}
    for position in range(start, last := max(ends)):
        for following in code[position].successors if position in best else ():
            if position < following <= last:
                merit = tuple(map(sum, zip(best[position][0], _merit([code[following]], work), strict=True)))
                if following not in best or merit > best[following][0]:
                    best[following] = merit, position
    step, path = max((end for end in ends if end in best), key=lambda end: best[end][0], default=None), []
    while step is not None:
        path.append(step)
        step = best[step][1]
    return path[::-1]


def _innermost_loops(code: Path, work: Work) -> list[Path]:
    """A turn of each loop that does the main work, and has no loop inside it that does."""
    ends_by_start: dict[int, list[int]] = {}
    for position, instruction in enumerate(code):
        for start in instruction.successors:
            if start <= position:
                ends_by_start.setdefault(start, []).append(position)
    turns = (_usual_path(code, work, start, ends) for start, ends in ends_by_start.items())
    working = [turn for turn in turns if work[0]([code[position] for position in turn])]
    starts = {turn[0] for turn in working}
    return [[code[position] for position in turn] for turn in working if starts.isdisjoint(turn[1:])]


def count(code: Path) -> InstructionCounts:
    """The main loop has the most products, or in a stage with none the most accesses to global memory."""
    work = (_products, _global_accesses) if _products(code) else (_global_accesses, _arithmetic)
    if loops := _innermost_loops(code, work):
        path = max(loops, key=lambda turn: _merit(turn, work))
    else:
        exits = [position for position, instruction in enumerate(code) if instruction.family == "EXIT"]
        path = [code[position] for position in _usual_path(code, work, 0, exits)]
    opcodes = Counter(step.family for step in path)
    return InstructionCounts(bool(loops), len(path), _products(path), dict(opcodes.most_common()))
