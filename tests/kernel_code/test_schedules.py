"""Schedules other than the default, and what NVRTC makes of the CUDA programs."""

import dataclasses
import re
import subprocess

import pytest

from _hpex_kernels.attention.cpu_schedule import Blocks
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.schedule import BACKWARD, FORWARD
from _hpex_kernels.kernel import Target
from helpers import assert_accurate, recorded
from hpex_hidet._cases.accuracy import measure
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.fp8_cast import cases as fp8_cast
from hpex_hidet._ops.multi_tensor.cases import samples as optimizer_samples
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._ops.rope import cases as rope
from hpex_hidet._ops.softmax import cases as softmax
from hpex_hidet._runtime import compiler, cxx, events, nvrtc, plans
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule, run_two_schedules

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
    fp8_cast.fitted((41, 584), bf16),
    fp8_cast.fitted((41, 77), fp16),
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


@pytest.mark.parametrize("sample", parameters(QUICK, THOROUGH))
def test_cuda_schedules_are_right_and_fit_their_registers(sample):
    assert_no_spills(run_two_schedules(sample, emulated("sm_90")), "sm_80", "sm_90")


REPRESENTATIVE = [
    rms_norm.sample((19, 576), bf16),
    rms_norm.sample((3, 32776), fp32),
    softmax.sample((19, 1000), fp32),
    softmax.sample((2, 70000), bf16),
    QUICK[4],
    rope.with_learned_tables(QUICK[4]),
]


@pytest.mark.parametrize("sample", parameters([], REPRESENTATIVE))
def test_every_cuda_schedule(sample):
    assert_no_spills(run_every_schedule(sample, emulated("sm_90")), "sm_90")


CPU_QUICK = [*QUICK[1::3], attention_training.sample(attention.Shape(1, 4, 2, 300, 500, 64), bf16, causal=True)]
CPU_REPRESENTATIVE = [
    *REPRESENTATIVE[::2],
    REPRESENTATIVE[5],
    attention_training.sample(attention.Shape(1, 4, 2, 450, 900, 72), bf16, "padding", True, 0.2),
    attention.sample(attention.Shape(1, 7, 1, 1, 531, 72), bf16, "scattered"),
]


@pytest.mark.parametrize("sample", parameters(CPU_QUICK, [s for cases in ALL_CASES.values() for s in cases.samples]))
def test_cpu_schedules_are_right(sample):
    run_two_schedules(sample)


@pytest.mark.parametrize("sample", parameters([], CPU_REPRESENTATIVE))
def test_every_cpu_schedule(sample):
    run_every_schedule(sample)


def stack_bytes(build, folder):
    command = [
        *cxx.command(),
        *compiler.flags(build.target),
        "-w",
        "-fstack-usage",
        "-c",
        "-xc++",
        "-",
        "-o",
        "kernel.o",
    ]
    subprocess.run(command, input=compiler.compiled(build).source, text=True, cwd=folder, check=True)
    return max(int(line.split("\t")[1]) for line in (folder / "kernel.su").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "head", "estimate", "mebibytes"),
    [
        (FORWARD, 64, Blocks.forward_stack_bytes, 1),
        (FORWARD, 512, Blocks.forward_stack_bytes, 1),
        (BACKWARD, 400, Blocks.backward_stack_bytes, 3),
    ],
    ids=["forward", "wide forward", "backward"],
)
def test_the_largest_blocks_fit_the_documented_stack(kernel, head, estimate, mebibytes, tmp_path):
    problem, target = Problem("float32", head, head, None, False, True, dropout=True), Target("cpu", "avx512")
    largest = max(kernel.space(problem, target), key=lambda blocks: estimate(blocks, problem))
    assert stack_bytes(events.Build(kernel, problem, largest, target), tmp_path) <= mebibytes << 20


@pytest.mark.parametrize("host", [None, "sm_86"], ids=["cpu", "cuda"])
def test_every_kernel_has_a_space_worth_tuning(host):
    spaces = {}

    def note(kernel, space):
        spaces[kernel.name] = space
        return space[0]

    with plans.override(host=host and plans.emulator(host), chooser=note, loader=plans.load_nothing):
        for sample in [*CPU_REPRESENTATIVE, optimizer_samples.sample("FusedAdamW", bf16)]:
            measure(sample, Inputs("cpu"))
    assert len(spaces) == 10
    for name, space in spaces.items():
        assert 6 <= len(space) == len(set(space)) <= 16, name


def streaming(space):
    return next(schedule for schedule in space if schedule.streams_from == 0)


@pytest.mark.parametrize("sample", [softmax.sample((37, 1001), dtype) for dtype in (fp32, bf16)], ids=["fp32", "bf16"])
def test_streamed_rows_may_start_at_any_address(sample):
    run_schedule(sample, streaming)


def test_an_output_large_enough_to_be_streamed_by_default():
    assert_accurate(softmax.sample((4200, 1001), fp32), Inputs("cpu"))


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
