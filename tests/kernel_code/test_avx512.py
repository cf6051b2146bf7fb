"""The CPU programs for every instruction set, whatever this machine has.

Each is compiled for real. To run one that needs AVX-512, it is compiled again for AVX2 with models of the
instructions, which tests all but the instructions themselves. Their encodings are compared with g++'s intrinsics.
"""

import re
import subprocess
from pathlib import Path

import pytest

import _hpex_kernels
from _hpex_kernels.kernel import Target
from helpers import assert_accurate
from hpex_hidet._cases.case import DTYPES, Inputs, labelled
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._ops.rope import cases as rope
from hpex_hidet._ops.softmax import cases as softmax
from hpex_hidet._runtime import compiler, cxx, plans
from modelled_cpus import Modelled
from schedules import run_schedule

fp32, bf16, fp16 = DTYPES


STREAMED = {
    "norm": ("avx512", rms_norm.sample((9, 111), bf16)),
    "softmax": ("avx512", softmax.sample((3, 203), fp16)),
    "rope": ("avx512_bf16", labelled(rope.SAMPLES, "V3, half rotated")),
}
DECODING = "avx512_bf16", attention.sample(attention.Shape(1, 7, 1, 1, 531, 72), bf16, "scattered")
TRAINING = (
    "avx512_bf16",
    attention_training.sample(attention.Shape(1, 3, 1, 67, 203, 67, 80), bf16, "padding", False, 0.2),
)
QUICK = [
    *STREAMED.values(),
    DECODING,
    ("avx2", rms_norm.sample((9, 111), bf16)),
    ("avx2", attention.sample(attention.Shape(2, 3, 1, 40, 130, 64), bf16, "padding")),
    ("avx512_bf16", attention.sample(attention.Shape(1, 2, 1, 70, 130, 35, 40), bf16, "padding", causal=True)),
]
THOROUGH = [
    (arch, sample)
    for cases in ALL_CASES.values()
    for sample in cases.samples
    for arch in (["avx512", "avx512_bf16"] if "bf16" in sample.label else ["avx512_bf16"])
] + [
    TRAINING,
    ("avx512", attention.sample(attention.Shape(1, 2, 1, 45, 300, 80, 40), fp32, "bias")),
    ("avx512_bf16", attention.sample(attention.Shape(2, 2, 1, 70, 301, 67, 80), bf16, "padding", causal=True)),
    (
        "avx512",
        attention_training.sample(attention.Shape(1, 2, 1, 250, 250, 24), bf16, "", True, 0.2, sliding_window=90),
    ),
]


@pytest.mark.parametrize(
    ("arch", "sample"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in THOROUGH)],
    ids=lambda value: getattr(value, "label", value),
)
def test_programs_for_each_instruction_set(arch, sample):
    with plans.override(host=Modelled(arch)):
        assert_accurate(sample, Inputs("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        *(pytest.param(case, "streams_from", 0, id=name) for name, case in STREAMED.items()),
        (TRAINING, "tile_rows", 8),
        (DECODING, "accumulators", 32),
    ],
)
def test_schedules_with_other_instructions_or_registers(case, field, value):
    """The rest differ from these and from the default only as they do with AVX2, where every one is run."""
    arch, sample = case
    run_schedule(sample, lambda space: next(s for s in space if getattr(s, field) == value), [Modelled(arch)])


# Each wrapper of x86.h, and the intrinsic that should give the same instruction with the same operands.
INTRINSICS = {
    "words f(halves a)": ("vpmovzxwd(a)", "(words)_mm512_cvtepu16_epi32((__m256i)a)"),
    "words f(octets *a)": ("vpmovzxbd(a)", "(words)_mm512_cvtepu8_epi32(_mm_loadu_si128((__m128i *)a))"),
    "wide_halves f(halves a, long)": ("vpmovsxbw(a)", "(wide_halves)_mm512_cvtepi8_epi16((__m256i)a)"),
    "halves f(octets *a, int)": ("vpmovsxbw(a)", "(halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((__m128i *)a))"),
    "halves f(words a)": ("vpmovdw(a)", "(halves)_mm512_cvtepi32_epi16((__m512i)a)"),
    "vec f(halves a, int)": ("vcvtph2ps(a)", "_mm512_cvtph_ps((__m256i)a)"),
    "halves f(vec a)": ("vcvtps2ph(a)", "(halves)_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)"),
    "halves f(vec a, int)": ("vcvtneps2bf16(a)", "(halves)_mm512_cvtneps_pbh(a)"),
    "vec f(vec a, long)": ("vsqrtps(a)", "_mm512_sqrt_ps(a)"),
    "vec f(vec a, short)": ("vrsqrt14ps(a)", "_mm512_rsqrt14_ps(a)"),
    "vec f(vec a, vec b)": ("vmaxps(a, b)", "_mm512_max_ps(a, b)"),
    "words f(words a, words b)": ("vpmuludq(a, b)", "(words)_mm512_mul_epu32((__m512i)a, (__m512i)b)"),
    "vec f(vec a, vec b, vec c)": ("vdpbf16ps(a, b, c)", "_mm512_dpbf16_ps(a, (__m512bh)b, (__m512bh)c)"),
    "void f(vec *a, vec b)": ("vmovntps(a, b)", "_mm512_stream_ps((float *)a, b)"),
    "void f(halves *a, halves b)": ("vmovntdq(a, b)", "_mm256_stream_si256((__m256i *)a, (__m256i)b)"),
}


def test_wrappers_assemble_as_the_intrinsics_do():
    header = (Path(_hpex_kernels.__file__).parent / "lib" / "cpu" / "x86.h").read_text()

    def instructions(form):
        functions = "\n".join(f"{signature} {{ return {forms[form]}; }}" for signature, forms in INTRINSICS.items())
        command = [*cxx.command(), *compiler.flags(Target("cpu", "avx512_bf16")), "-S", "-xc++", "-", "-o", "-"]
        source = f"#include <immintrin.h>\n#define LANES 16\n{header}\n{functions}"
        assembly = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
        return [line.split() for line in re.findall(r"^\tv(?!zeroupper).*", assembly, re.MULTILINE)]

    assert len(instructions(0)) == len(INTRINSICS)
    assert instructions(0) == instructions(1)
