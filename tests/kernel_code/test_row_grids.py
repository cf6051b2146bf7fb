"""The row kernels keep an H100 busy, by their real grids, registers and machine code."""

import re
from typing import NamedTuple

import pytest
import torch

from _hpex_kernels.kernel import Target, ceil_div
from hpex_hidet import tuning
from hpex_hidet._ops import masked_softmax, rms_norm, softmax
from hpex_hidet._ops.softmax import fp8 as fp8_softmax
from hpex_hidet._runtime import compiler, occupancy, plans
from hpex_hidet._runtime.device import block_counter
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet._runtime.occupancy import Resources
from hpex_hidet.tuning._inspection import _AbsentGpu
from hpex_hidet.tuning._machine_code import parse

fp32, bf16 = torch.float32, torch.bfloat16
PROCESSORS = 132


class Grid(NamedTuple):
    blocks: int
    resident: int


def grids(function, arch="sm_90"):
    """Of each stage that `function` would launch on a GPU."""
    found = {}

    def load(build, device):
        program = compiler.compiled(build)

        def launch(tensors, scalars):
            for stage in program.stages:
                if blocks := block_counter(stage, device.processors())([*tensors, *scalars]):
                    resident = occupancy.resources(program, stage).resident_blocks(build.target)
                    found[stage.name.removeprefix("hidet_")] = Grid(blocks, resident)

        return launch

    with plans.override(host=_AbsentGpu(arch), loader=load):
        function()
    return found


@pytest.mark.parametrize(
    ("arch", "block", "blocks"),
    [
        ("sm_90", Resources(256, 64, 0), 4),
        ("sm_90", Resources(256, 65, 0), 3),  # registers come eight at a time
        ("sm_90", Resources(96, 100, 0), 5),  # four warps to a scheduler, where the sum alone would allow 19 in all
        ("sm_90", Resources(128, 32, 113 << 10), 2),
        ("sm_90", Resources(128, 32, (113 << 10) + 1), 1),
        ("sm_90", Resources(512, 16, 0), 4),
        ("sm_86", Resources(512, 16, 0), 3),
        ("sm_80", Resources(32, 16, 0), 32),
        ("sm_86", Resources(32, 16, 0), 16),
        ("sm_89", Resources(32, 16, 0), 24),
    ],
)
def test_each_limit_on_resident_blocks(arch, block, blocks):
    assert block.resident_blocks(Target("cuda", arch, SHARED_BYTES[arch])) == blocks


def norm_backward_grid(width, dtype, arch="sm_90"):
    x, weight = torch.empty(width, dtype=dtype).expand(2200, width), torch.empty(width, dtype=dtype)
    return grids(lambda: rms_norm.backward_op(x, x, weight, 1e-6), arch)["rms_norm_backward"]


@pytest.mark.parametrize(
    ("width", "dtype", "arch"),
    [
        (4096, bf16, "sm_90"),
        (8192, bf16, "sm_90"),
        *(
            pytest.param(width, dtype, arch, marks=pytest.mark.slow)
            for width, dtype in [(576, bf16), (3584, bf16), (4096, fp32), (4097, bf16), (8192, fp32), (16384, bf16)]
            for arch in ("sm_80", "sm_86", "sm_90")
        ),
    ],
)
def test_the_norms_backward_pass_is_one_full_wave(width, dtype, arch):
    grid = norm_backward_grid(width, dtype, arch)
    assert grid.blocks == min(grid.resident, 4) * PROCESSORS


def busy_share(grid):
    """Of the multiprocessors' time, if the blocks are equal."""
    return grid.blocks / (ceil_div(grid.blocks, PROCESSORS) * PROCESSORS)


SOFTMAXES = {
    "forward": lambda x: softmax.forward_op(x, x.dtype, False),
    "backward": lambda x: softmax.backward_op(x, x, x.dtype),
    "masked": lambda x: masked_softmax.forward_op(x, x[0], None, None, 0.5, True, x.dtype),
    "masked backward": lambda x: masked_softmax.backward_op(x, x, None, None, 0.5, True, x.dtype),
    "fp8": lambda x: fp8_softmax.softmax_op(x, None, None, None, None, 1.0, 1.0, torch.float8_e4m3fn),
}


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("forward", fp32),
        ("backward", bf16),
        *(pytest.param(form, bf16, marks=pytest.mark.slow) for form in SOFTMAXES if form != "backward"),
    ],
)
def test_a_few_rows_of_logits_fill_the_gpu(form, dtype):
    for rows in (8, 32):
        stages = grids(lambda rows=rows: SOFTMAXES[form](torch.empty(rows, 128256, dtype=dtype)))
        assert len(stages) == 2
        for grid in stages.values():
            assert busy_share(grid) >= 0.9 and grid.blocks <= grid.resident * PROCESSORS


def test_enough_rows_take_one_launch():
    (grid,) = grids(lambda: SOFTMAXES["backward"](torch.empty(PROCESSORS, 40000, dtype=bf16))).values()
    assert grid.blocks == PROCESSORS


def runs_of_loads(stage):
    """How many 16-byte loads are issued together, each time, before an instruction reads what one of them brings."""
    runs, awaited = [0], set()
    for instruction in parse(stage.sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)]
        if instruction.opcode.startswith("LDG.E.128"):
            runs[-1] += 1
            awaited.update(range(registers[0], registers[0] + 4))
        elif awaited.intersection(registers[1:]):
            runs, awaited = [*runs, 0], set()
    return [run for run in runs if run]


def norm(x):
    return rms_norm.forward_op(x, x[0], 1e-6, x.dtype)


def norm_backward(x):
    return rms_norm.backward_op(x, x, x[0], 1e-6)


@pytest.mark.parametrize(
    ("call", "width", "least"),
    [
        (SOFTMAXES["backward"], 4096, 4),
        (SOFTMAXES["backward"], 128256, 4),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (SOFTMAXES["forward"], 4096, 2),
                (SOFTMAXES["forward"], 128256, 4),
                (SOFTMAXES["masked"], 4096, 4),
                (SOFTMAXES["masked"], 128256, 4),
                (SOFTMAXES["masked backward"], 4096, 4),
                (norm, 3584, 2),
                (norm_backward, 3584, 4),
                (norm_backward, 8192, 4),
            ]
        ),
    ],
)
def test_a_threads_loads_do_not_wait_in_turn(call, width, least):
    (program,) = tuning.inspect(call, torch.empty(2, width, dtype=bf16), arch="sm_90")
    for stage in program.stages:
        assert "sum_partials" in stage.name or min(runs_of_loads(stage)) >= least
