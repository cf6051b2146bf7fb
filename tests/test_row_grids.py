"""The row kernels fill an H100, by their real grids and the registers that ptxas gives them."""

from typing import NamedTuple

import pytest
import torch

from _hpex_kernels.kernel import Target
from hpex_hidet._ops import rms_norm
from hpex_hidet._runtime import compiler, occupancy, plans
from hpex_hidet._runtime.device import block_counter
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet._runtime.occupancy import Resources
from hpex_hidet.tuning._inspection import _AbsentGpu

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
