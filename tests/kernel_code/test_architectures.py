"""Each kernel's default schedule compiles for each GPU, and fits its registers and its shared memory.

The problems are those of the ops' samples, so a new op is covered by its cases.
"""

import functools
import importlib
import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch

import _hpex_kernels
from _hpex_kernels.kernel import ITEM_BYTES, Kernel, Target
from _hpex_kernels.probes.schedule import ECHO, Problem
from hpex_hidet import functional
from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops.sparse import segments
from hpex_hidet._runtime import compiler, plans
from hpex_hidet.kernels import FusedSDPA
from schedules import assert_no_spills
from tools.gpu_report.instructions import PROBES
from tools.gpu_report.ops import results

pytestmark = pytest.mark.slow

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100": 227, "sm_120": 99}
"""The most that one block can have."""
FAMILIES = sorted(file.parent.name for file in Path(_hpex_kernels.__file__).parent.glob("*/schedule.py"))


def kernels_of(family):
    declared = vars(importlib.import_module(f"_hpex_kernels.{family}.schedule")).values()
    return {kernel for kernel in declared if isinstance(kernel, Kernel)}


class AbsentGpu:
    def __init__(self, arch):
        self.target, self.name = Target("cuda", arch, SHARED_KIB[arch] << 10), f"no GPU ({arch})"

    def processors(self):
        return 132


def make_every_call(gpu):
    # No kernel runs, so a permutation cannot read its result's size.
    with mock.patch.object(segments, "checked_size", lambda sums, permute, lengths, count, size: count):
        for cases in ALL_CASES.values():
            for sample in cases.samples:
                results(sample, sample.arguments(Inputs("cpu")))
    q = torch.zeros(1, 1, 32, 64)
    FusedSDPA.apply(q, q, q, None, 0.1, False, None, "None", False, None, "left", True)  # returns the dropout mask
    probes = [(probe.kernel, probe.problem) for probe in PROBES.values() if probe.fits(gpu.target)]
    for kernel, problem in [(ECHO, Problem()), *probes]:
        plans.plan(kernel, problem, gpu)


@functools.cache
def default_builds(arch):
    """By kernel. Nothing is compiled or launched."""
    gpu, builds = AbsentGpu(arch), defaultdict(dict)

    def note(build, device):
        builds[build.kernel][build] = None
        return plans.run_nothing

    with plans.override(host=gpu, loader=note):
        make_every_call(gpu)
    return {kernel: list(found) for kernel, found in builds.items()}


def width(build):
    """A measure of the bytes in a head or a row."""
    fields = build.problem or ()
    item_bytes = max((ITEM_BYTES.get(field, 1) for field in fields if isinstance(field, str)), default=1)
    return item_bytes * sum(field for field in fields if type(field) is int)


def representatives(builds, arch):
    """The widest, and one other. The architectures spread those over the rest."""
    widest, *others = sorted(builds, key=width, reverse=True)
    turn = len(others) * list(SHARED_KIB).index(arch) // len(SHARED_KIB)
    return [widest, *others[turn : turn + 1]]


def shared_bytes(program, stage):
    log = re.search(rf"entry function '{stage.name}'(.*?)(?=entry function|\Z)", program.log, re.DOTALL)[1]
    return stage.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", log)))


def test_the_samples_reach_every_kernel():
    reached = {kernel for arch in SHARED_KIB for kernel in default_builds(arch)}
    declared = set().union(*map(kernels_of, FAMILIES))
    assert {kernel.name for kernel in reached ^ declared} == set()


@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.parametrize("family", FAMILIES)
def test_default_schedules_fit(family, arch):
    found = [builds for kernel, builds in default_builds(arch).items() if kernel.family == family]
    assert found
    for build in (build for builds in found for build in representatives(builds, arch)):
        assert_no_spills([build], arch)
        program = compiler.compiled(build)
        for stage in program.stages:
            assert shared_bytes(program, stage) <= build.target.shared_bytes, f"{stage.name} of {build}"


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_a_large_linear_layer_fits(arch):
    """The samples have too few tiles to be given the widest warps."""
    x, weight, bias = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(4096, 4096), (4096, 4096), (4096,)])
    builds = []

    def note(build, device):
        builds.append(build)
        return plans.run_nothing

    with plans.override(host=AbsentGpu(arch), loader=note):
        functional.linear(x, weight)
        functional.linear(x.requires_grad_(), weight.requires_grad_(), bias).backward(x.detach())
    assert len([build for build in builds if build.kernel.name == "linear"]) >= 4
    assert_no_spills(builds, arch)
