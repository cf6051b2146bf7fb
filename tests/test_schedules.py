"""Schedules other than the default, and what NVRTC makes of the CUDA programs."""

import dataclasses
import re

import pytest

from _hpex_kernels.kernel import Target
from helpers import assert_accurate, recorded
from hpex_hidet._cases import ALL_CASES, attention, attention_training, rms_norm, rope, softmax
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._runtime import compiler, events, nvrtc, plans

fp32, bf16, fp16 = DTYPES

QUICK = [
    rms_norm.sample((5, 3584), fp16),
    rms_norm.sample((3, 1025), fp32),
    softmax.sample((3, 1025), fp32),
    softmax.sample((3, 4096), fp16),
    rope.llama_sample((2, 70, 3, 64), bf16, indexed=True),
    rms_norm.sample((3, 576), fp32),  # where ptxas, left to itself, spills
]
WIDTHS = (3, 8, 100, 128, 576, 2048, 4097, 8192, 16384, 32768, 32776)
THOROUGH = [
    *(sample for name in ("rms_norm", "rope", "softmax") for sample in ALL_CASES[name].samples),
    *(
        module.sample((19, width), dtype)
        for module in (rms_norm, softmax)
        for width in WIDTHS
        for dtype in (fp32, bf16)
    ),
]


def parameters(quick, thorough):
    slow = [pytest.param(s, id=f"{s.reference.__module__}: {s.label}", marks=pytest.mark.slow) for s in thorough]
    return [*(pytest.param(s, id=f"quick {s.reference.__module__}: {s.label}") for s in quick), *slow]


def check_every_schedule(sample, host_for):
    """Runs the n-th schedule of each kernel on `host_for(n)`. Returns the programs that ran."""
    builds, sizes, n = set(), [1], 0
    while n < max(sizes):

        def nth(kernel, space, n=n):
            sizes.append(len(space))
            return space[n % len(space)]

        with plans.override(host=host_for(n), chooser=nth), recorded(events.Launched) as launches:
            assert_accurate(sample, Inputs("cpu"))
        builds |= {launch.build for launch in launches}
        n += 1
    return builds


@pytest.mark.parametrize("sample", parameters(QUICK, THOROUGH))
def test_cuda_schedules_are_right_and_fit_their_registers(sample):
    builds = check_every_schedule(sample, lambda n: plans.emulator("sm_90", n + 1))
    assert builds
    for build in builds:
        for arch in ("sm_80", "sm_90"):
            log = compiler.compiled(dataclasses.replace(build, target=Target("cuda", arch))).log
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, f"{build}: {log}"


CPU_QUICK = [*QUICK[1::3], attention_training.sample(attention.Shape(1, 4, 2, 300, 500, 64), bf16, causal=True)]


@pytest.mark.parametrize("sample", parameters(CPU_QUICK, [s for cases in ALL_CASES.values() for s in cases.samples]))
def test_cpu_schedules_are_right(sample):
    assert check_every_schedule(sample, lambda n: None)


@pytest.mark.parametrize("sample", [QUICK[0], QUICK[3], QUICK[4]], ids=lambda sample: sample.reference.__module__)
def test_aligned_rows_move_16_bytes_at_a_time(sample):
    with plans.override(host=plans.emulator("sm_90")), recorded(events.Launched) as launches:
        sample.function(*sample.arguments(Inputs("cpu")))
    target = Target("cuda", "sm_90")
    source = compiler.compiled(dataclasses.replace(launches[0].build, target=target)).source
    ptx = nvrtc.compile_source(source, compiler.flags(target), "PTX")[0].decode()
    accesses = set(re.findall(r"\b(?:ld|st)\.global(?:\.nc)?\.(\S+)", ptx))
    assert accesses - {"u64", "b64"} <= {"v4.u32", "v4.b32", "v2.b64"}  # a position id has 64 bits
    assert accesses
