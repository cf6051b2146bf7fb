"""What a CUDA program does to memory: read from NVRTC's PTX, or counted in a run."""

import ctypes
import dataclasses
import re
from collections import Counter, defaultdict

import torch

from _hpex_kernels.kernel import Target
from helpers import recorded
from hpex_hidet._cases.case import Inputs, differentiable_part
from hpex_hidet._runtime import compiler, events, nvrtc, plans
from hpex_hidet._runtime.emulator import launcher

_MOST_TENSORS = 1024
_ARITHMETIC = re.compile(r"^\s*(?:cvta|add|mov|selp|mad)\.\S+\s+(%rd\d+), (.*);", re.MULTILINE)
_ACCESS = re.compile(r"\b((?:ld|st|red|atom)\.(?!shared|param|const)\S+)\s[^[;]*\[(%rd\d+)")
_COPY = re.compile(r"\bcp\.async\.c[ag]\S+\s+\[.*?\], \[(%rd\d+).*?\], (\d+)")


def run_both_ways(sample):
    """Returns the programs that ran. Unlike a check, this leaves deterministic mode off."""
    arguments = sample.arguments(Inputs("cpu"))
    leaves = [value.requires_grad_() if i in sample.gradients else value for i, value in enumerate(arguments)]
    with recorded(events.Launched) as seen:
        result = sample.function(*leaves)
        if sample.gradients:
            output = differentiable_part(result)
            output.backward(torch.ones_like(output))
    return list(dict.fromkeys(launch.build for launch in seen))


def _parameter_names(program, stage):
    (signature,) = re.findall(rf"\bvoid (?:__launch_bounds__\S*(?: \d+\))? )?{stage.name}\((.*)\)", program.source)
    return [re.search(r"\w+$", parameter)[0] for parameter in signature.split(", ")]


def _origins(ptx, pointers):
    """For each register, the pointer parameters that it may be an offset from."""
    origins = defaultdict(set)
    for register, number in re.findall(r"ld\.param\.\w+\s+(%rd\d+), \[\w+_param_(\d+)\]", ptx):
        origins[register].update(pointers.get(int(number), ()))
    steps = [(result, re.findall(r"%rd\d+", operands)) for result, operands in _ARITHMETIC.findall(ptx)]
    while changes := [(to, term) for to, terms in steps for term in terms if not origins[term] <= origins[to]]:
        for to, term in changes:
            origins[to] |= origins[term]
    return origins


def _width(opcode):
    lanes, bits = re.search(r"(?:\.v(\d))?\.[a-z]+(\d+)$", opcode).groups(1)
    return int(lanes) * int(bits) // 8


def compiled_widths(build, arch):
    """By stage and parameter, the bytes of each global access in the PTX. `*` stands for pointers read from memory."""
    target, widths = Target("cuda", arch), defaultdict(set)
    program = compiler.compiled(dataclasses.replace(build, target=target))
    entries = nvrtc.compile_source(program.source, compiler.flags(target), "PTX")[0].decode().split(".entry ")
    for stage in program.stages:
        (ptx,) = (entry for entry in entries if entry.startswith(f"{stage.name}("))
        parameters = enumerate(zip(_parameter_names(program, stage), stage.arguments, strict=True))
        origins = _origins(ptx, {i: [name] for i, (name, at) in parameters if program.parameters[at] == "pointer"})
        accesses = [(address, _width(opcode)) for opcode, address in _ACCESS.findall(ptx)]
        for address, width in accesses + _COPY.findall(ptx):
            for name in origins[address] or "*":
                widths[stage.name, name].add(int(width))
    return widths


class Watcher(launcher.Emulator):
    """As a `loader`, runs any architecture's programs with the counters that the emulator keeps for sm_90a's.

    By stage and parameter, `traffic` has the bytes that plain loads and stores moved at each width, and `sizes` has the
    bytes of the largest tensor that was passed. `*` stands for the tensors of a table.
    """

    def __init__(self):
        super().__init__("sm_90a")
        self.traffic, self.sizes, self.builds, self._tensors = defaultdict(Counter), Counter(), [], ()

    def __call__(self, build, device):
        source = dataclasses.replace(compiler.compiled(build), binary=b"", log="")
        run = self.load(compiler.from_source(build.kernel.name, source, self.target)[0])

        def launch(tensors, scalars):
            self._tensors = tensors
            run(tensors, scalars)

        return launch

    def _bytes(self, position):
        if position >= len(self._tensors):
            return max(tensor.nbytes for tensor in self._tensors[0].tensors if tensor is not None)
        return getattr(self._tensors[position], "nbytes", 0)

    def _stage_runner(self, program, stage, library):
        run_stage = super()._stage_runner(program, stage, library)
        names = dict(zip(stage.arguments, _parameter_names(program, stage), strict=True))

        def counted(arguments):
            table = torch.zeros(_MOST_TENSORS, 2, 17, dtype=torch.int64)
            launcher._runtime().simt_count_traffic(ctypes.c_void_p(table.data_ptr()))
            try:
                run_stage(arguments)
            finally:
                launcher._runtime().simt_count_traffic(None)
            for position, is_store, width in table.nonzero().tolist():
                key = stage.name, names.get(position, "*")
                self.traffic[key][width] += int(table[position, is_store, width])
                self.sizes[key] = max(self.sizes[key], self._bytes(position))

        return counted


def watch(sample, arch="sm_90", pick=lambda space: space[0]):
    watcher = Watcher()
    with plans.override(host=plans.emulator(arch), chooser=lambda kernel, space: pick(space), loader=watcher):
        watcher.builds = run_both_ways(sample)
    return watcher
