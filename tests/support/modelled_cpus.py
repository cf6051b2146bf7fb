"""CPUs with instructions that this one may lack."""

import dataclasses
from pathlib import Path

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import compiler, cxx
from hpex_hidet._runtime.cpu import Cpu

MODELS = Path(__file__).with_name("avx512_models.h")


class Modelled(Cpu):
    def load(self, program):
        if self.target.arch != "avx2":
            flags = [*compiler.flags(Target("cpu", "avx2")), "-O0", f'-DX86_MODELS="{MODELS}"']
            program = dataclasses.replace(program, binary=cxx.compile_library(program.source, flags)[0])
        return super().load(program)
