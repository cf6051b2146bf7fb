"""Plants bugs in real kernels, to show that the emulator catches them."""

import dataclasses
import re

import pytest

from helpers import assert_accurate, run_python
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._runtime import compiler, cxx, plans
from hpex_hidet._runtime.emulator.launcher import Emulator, KernelFault
from hpex_hidet._runtime.lowering.ptx import ptx_to_cpp

fp32, bf16, fp16 = DTYPES
NORM = dataclasses.replace(rms_norm.sample((5, 3584), fp16), gradients=())
ATTENTION = attention.sample(attention.Shape(2, 4, 2, 150, 150, 64), bf16, causal=True)


class Saboteur(Emulator):
    """Edits each program's C++ before running it."""

    def __init__(self, pattern, replacement, count, order, arch):
        super().__init__(arch, order)
        self.edit = pattern, replacement, count

    def load(self, program):
        pattern, replacement, count = self.edit
        prelude, marker, body = program.source.partition("static void hidet_")
        body, edits = re.subn(pattern, replacement, marker + body, count=count)
        if not edits:
            raise LookupError(f"nothing matches {pattern}")
        binary, _ = cxx.compile_library(prelude + body, compiler.flags(self.target))
        return super().load(dataclasses.replace(program, binary=binary))


def run_with_bug(sample, pattern, replacement="", count=0, order=0, arch="sm_90"):
    with plans.override(host=Saboteur(pattern, replacement, count, order, arch)):
        assert_accurate(sample, Inputs("cpu"))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_harmless_edit_passes_in_every_order(order):
    run_with_bug(NORM, r"__syncthreads\(\);", "__syncthreads(); __syncthreads();", order=order)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_missing_barrier_gives_a_wrong_result(order):
    with pytest.raises(AssertionError, match="output: error inf"):
        run_with_bug(NORM, r"__syncthreads\(\);", count=1, order=order)


def test_a_missing_wait_for_cp_async_gives_a_wrong_result():
    with pytest.raises(AssertionError, match="output: error inf"):
        run_with_bug(ATTENTION, r"simt::wait_for_copies\(.*?\);")


@pytest.mark.parametrize(
    ("pattern", "replacement", "order", "message"),
    [
        (r"< 3584\)", "< 3592)", 0, r"out-of-bounds access: byte \d+ of argument \d"),
        (", weight,", ", weight - 8,", 1, "out-of-bounds access: byte -(8|16) of argument 1"),
        (r"\(y \+", "(y - 8 +", 0, "out-of-bounds access: byte -16 of argument 2"),
        (", weight,", ", weight + 1,", 0, "misaligned access"),
        (r"of_warp\[", "of_warp[1 + ", 0, "index out of range"),
        (r"__syncthreads\(\);", "if (threadIdx.x % 2) __syncthreads();", 0, "deadlock"),
    ],
    ids=["past the end", "before the start", "write into the slack", "misaligned", "shared index", "divergent barrier"],
)
def test_a_fault_is_reported_and_the_next_launch_works(pattern, replacement, order, message):
    with pytest.raises(KernelFault, match=message):
        run_with_bug(NORM, pattern, replacement, order=order)
    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(NORM, Inputs("cpu"))


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        pytest.param(r"(hidet_stage\(start.*\n).*\n", r"\1", "TMA uses .* no fence.proxy.async", id="proxy fence"),
        pytest.param(r"simt::wgmma_fence\(\);", "", "since the last wgmma.fence", id="wgmma fence"),
        slow(r"(hidet_pin\w*\(words\w*\);\n).*\n", r"\1", "since the last wgmma.fence", id="the second wgmma fence"),
        slow(r"(hidet_prepare_pipes\(\);\n).*\n", r"\1", "mbarrier uses .* no fence", id="the barriers' fence"),
        slow(r"wgmma_wait\(1\)", "wgmma_wait(2)", "changed under a wgmma", id="wgmma wait"),
        slow(r"simt::wait_for_stores\(0\);", "", "bulk store", id="store wait"),
        slow(r"hidet_await_filled_\d\(turn\);", "", "arrivals|in flight|changed under", id="mbarrier wait"),
        slow(r"(mbarrier_update\(\(barrier\), 1, )\(size", r"\1(16 + size", "deadlock", id="expected bytes"),
        slow(r"set_registers\(160", "set_registers(168", "deadlock", id="too many registers"),
    ],
)
def test_a_mistake_in_a_hopper_kernel_is_reported(pattern, replacement, message):
    with pytest.raises(KernelFault, match=message):
        run_with_bug(ATTENTION, pattern, replacement, arch="sm_90a")


def test_bank_conflicts_are_counted():
    """Without its swizzle, the eight rows of each matrix that `stmatrix` writes fall into the same four banks."""
    host = Saboteur(r"(hidet_store_matrices\()offset", r"\1offset & ~0x70", 0, 0, "sm_90a")
    with pytest.raises(AssertionError, match="output: error"), plans.override(host=host):
        assert_accurate(ATTENTION, Inputs("cpu"))
    matrices = 8 * (192 // 8) * (64 // 8)  # in eight tiles of output
    assert host.bank_conflicts.total() == 7 * matrices and host.shared_accesses.total() >= matrices


def test_an_instruction_without_a_model_is_refused():
    with pytest.raises(NotImplementedError, match=r"tanh\.approx\.f32"):
        ptx_to_cpp("tanh.approx.f32 %0, %1;", ["y", "x"])


def test_the_environment_turns_it_on():
    code = """
        import torch
        from hpex_hidet._runtime import events
        from hpex_hidet.functional import softmax
        with events.subscribe(lambda event: print(event.build.target)):
            softmax(torch.randn(3, 200), -1)
    """
    output = run_python(code, HPEX_HIDET_BACKEND="Emulator", HPEX_HIDET_ARCH="SM_80").stdout
    assert set(output.splitlines()) == {"emulator sm_80"}
    refused = run_python(code, check=False, HPEX_HIDET_BACKEND="emulator", HPEX_HIDET_ARCH="sm_75")
    assert "HPEX_HIDET_ARCH must be one of sm_80, sm_90, sm_90a, got 'sm_75'" in refused.stderr
