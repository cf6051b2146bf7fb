"""What a CUDA program's blocks take of a multiprocessor, and so how many run on one at once."""

import functools
import re
from typing import NamedTuple

from _hpex_kernels.kernel import Target, ceil_div
from hpex_hidet._runtime import compiler
from hpex_hidet._runtime.events import Build
from hpex_hidet._runtime.program import Program, Stage

_WARP = 32
_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 16384  # a warp's registers all come from its scheduler's quarter
_REGISTER_UNIT, _SHARED_UNIT = 256, 128
_RESERVED_SHARED = 1024  # for each block, by the driver
_WARPS_AND_BLOCKS = {80: (64, 32), 86: (48, 16), 87: (48, 16), 90: (64, 32), 100: (64, 32), 103: (64, 32)}
"""The most that a multiprocessor holds, by generation."""
_OTHERS_WARPS_AND_BLOCKS = 48, 24
_EMULATED_REGISTERS = 64  # g++ builds the emulator's programs, so they have no count


class Resources(NamedTuple):
    """Of one block."""

    threads: int
    registers: int
    """For each thread."""
    shared_bytes: int
    spilled_bytes: int = 0

    def resident_blocks(self, target: Target) -> int:
        most_warps, most_blocks = _WARPS_AND_BLOCKS.get(target.generation, _OTHERS_WARPS_AND_BLOCKS)
        warp_registers = _rounded_up(self.registers * _WARP, _REGISTER_UNIT)
        warps = min(_SCHEDULERS * (_SCHEDULER_REGISTERS // warp_registers), most_warps)
        block_bytes = _rounded_up(self.shared_bytes + _RESERVED_SHARED, _SHARED_UNIT)
        by_shared = (target.shared_bytes + _RESERVED_SHARED) // block_bytes
        return min(warps // ceil_div(self.threads, _WARP), by_shared, most_blocks)


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def resources(program: Program, stage: Stage) -> Resources:
    """From the log of ptxas, which has a part for each stage."""
    part = program.log.partition(f"entry function '{stage.name}'")[2].partition("entry function")[0]

    def logged(unit: str, otherwise: int = 0) -> int:
        found = re.search(rf"(\d+) {unit}", part)
        return int(found[1]) if found else otherwise

    registers, shared_bytes = logged("registers", _EMULATED_REGISTERS), stage.shared_bytes + logged("bytes smem")
    return Resources(stage.threads, registers, shared_bytes, logged("bytes spill stores"))


@functools.cache
def resident_blocks(build: Build, stage: int = 0) -> int:
    """How many blocks of one of the program's stages fit on a multiprocessor."""
    program = compiler.compiled(build)
    return resources(program, program.stages[stage]).resident_blocks(build.target)
