"""The CUDA schedules of attention: right in the emulator, and free of spills under NVRTC."""

import itertools
import math
import re

import pytest
import torch

from _hpex_kernels.attention.problem import MAX_HEAD, Problem
from _hpex_kernels.attention.schedule import DECODE, FORWARD
from _hpex_kernels.kernel import Target
from helpers import assert_accurate, quick_first
from hpex_hidet._cases.case import DTYPES, Inputs, Sample
from hpex_hidet._ops.attention.cases.forward import Shape, plain, sample
from hpex_hidet._runtime import compiler, events, nvrtc, plans
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.kernels import FusedSDPA
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules

fp32, bf16, fp16 = DTYPES


def prompt(head, value_head, dtype, mask="", causal=False, keys=200):
    """Two tiles of queries, and whole and partial tiles of keys."""
    return sample(Shape(1, 2, 1, 135, keys, head, value_head), dtype, mask, causal)


def decoding(head, value_head, dtype, mask="", rows=(3, 2), keys=330):
    group, queries = rows
    return sample(Shape(2, group, 1, queries, keys, head, value_head), dtype, mask, name="decode")


QUICK = [
    prompt(128, 128, bf16, causal=True),
    decoding(128, 128, bf16, "padding", rows=(19, 1)),
    prompt(64, 64, fp16, "lowest"),
    prompt(37, 150, fp32, "scattered", causal=True, keys=71),
    decoding(21, 300, fp16, "bias", keys=261),
]
HEADS = [(1, 1), (32, 32), (40, 56), (64, 64), (120, 104), (127, 129), (256, 256), (8, 264), (511, 509)]
MASKS = ["", "padding", "bias", "scattered", "lowest"]
THOROUGH = [
    *(prompt(head, head, bf16, causal=causal) for head in (64, 128) for causal in (False, True)),
    *(prompt(head, head, dtype) for head, dtype in ((96, fp16), (256, fp16), (32, fp32), (64, fp32))),
    *(
        case
        for (i, heads), (j, dtype) in itertools.product(enumerate(HEADS), enumerate([fp32, None]))
        for case in (
            prompt(*heads, dtype or (bf16, fp16)[i % 2], MASKS[(i + 2 * j) % 5], causal=i % 3 == j, keys=70 + i),
            decoding(*heads, dtype or (fp16, bf16)[i % 2], MASKS[(i + j + 3) % 5], keys=400 + i),
        )
    ),
]


@pytest.mark.parametrize("case", quick_first(QUICK, 2), ids=lambda case: case.label)
def test_schedules_are_right_in_every_order(case):
    assert_no_spills(run_two_schedules(case, emulated("sm_90", range(3))), ("sm_90", "sm_80")[QUICK.index(case) % 2])


@pytest.mark.slow
@pytest.mark.parametrize("case", THOROUGH, ids=lambda case: case.label)
def test_schedules_of_every_width_fit_their_registers(case):
    assert_no_spills(run_two_schedules(case, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("case", [QUICK[0], prompt(64, 64, fp32), QUICK[3]], ids=lambda case: case.label)
def test_every_schedule(case):
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("make_case", [prompt, decoding])
@pytest.mark.parametrize("dtype", [fp32, bf16], ids=str)
def test_the_widest_heads_run_in_the_least_shared_memory(make_case, dtype):
    assert_no_spills(run_two_schedules(make_case(MAX_HEAD, MAX_HEAD, dtype, keys=70), emulated("sm_86")), "sm_86")


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_head_size_has_a_schedule_that_fits(arch):
    target, widths = Target("cuda", arch, SHARED_BYTES[arch]), range(1, MAX_HEAD + 1, 17)
    for dtype, head, value_head, mask in itertools.product(("float32", "float16"), widths, widths, (None, "float32")):
        problem = Problem(dtype, head, value_head, mask, False, True)
        forward = [tiles.forward_bytes(problem) for tiles in FORWARD.space(problem, target)]
        decode = [tiles.decode_bytes(problem) for tiles in DECODE.space(problem, target)]
        assert forward and decode and max(forward + decode) <= target.shared_bytes


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize(("dtype", "size", "scale"), [(bf16, 1, 0.0), (bf16, 1, -0.2), (fp16, 1e4, 3.0)], ids=str)
def test_any_scale_and_any_size_of_logit(queries, dtype, size, scale):
    def arguments(make):
        q, k = (make.normal(1, 2, tokens, 64, dtype=dtype, scale=size) for tokens in (queries, 300))
        return q, k, make.normal(1, 2, 300, 64, dtype=dtype), make.booleans(queries, 300), 0.0, False, scale

    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(Sample("scaled", FusedSDPA.apply, plain, arguments), Inputs("cpu"))


@pytest.mark.parametrize("queries", [4, 40])
def test_float32_keeps_its_infinities_through_the_split_into_tf32(queries):
    def arguments(make):
        q, k, v = (make.normal(1, 3, tokens, 32) for tokens in (queries, 50, 50))
        k[0, 0, 7, 3], v[0, 1, 9, 5], q[0, 2, 1, 0] = math.inf, -math.inf, math.nan
        q[0, 0, 0, 3], q[0, 0, 1, 3] = -1.0, 1.0  # the first row ignores that key, and the second is NaN
        return q, k, v

    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(Sample("special", FusedSDPA.apply, plain, arguments), Inputs("cpu"))


@pytest.mark.parametrize("causal", [False, True])
def test_a_single_token_may_have_any_stride(causal):
    def arguments(make):
        return *(make.normal(1, 1, 1, 129, dtype=bf16)[..., :128] for _ in "qkv"), None, 0.0, causal

    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(Sample("one token", FusedSDPA.apply, plain, arguments), Inputs("cpu"))


def test_causal_heads_in_uneven_sections():
    """So many keys that only two heads share a section. Top-left causality never reads past the queries."""

    def arguments(make):
        k, v = (torch.zeros(1, 5, 30_000, 64, dtype=bf16) for _ in "kv")
        k[:, :, :140], v[:, :, :140] = make.normal(2, 1, 5, 140, 64)
        return make.normal(1, 5, 140, 64, dtype=bf16), k, v, None, 0.0, True

    def on_the_visible_keys(q, k, v, *rest):
        return plain(q, k[:, :, :140], v[:, :, :140], *rest)

    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(Sample("sections", FusedSDPA.apply, on_the_visible_keys, arguments), Inputs("cpu"))


def test_the_default_program_moves_16_bytes_at_a_time():
    problem, target = Problem("bfloat16", 128, 128, None, True, True), Target("cuda", "sm_90", SHARED_BYTES["sm_90"])
    source = compiler.compiled(events.Build(FORWARD, problem, FORWARD.space(problem, target)[0], target)).source
    ptx = nvrtc.compile_source(source, compiler.flags(target), "PTX")[0].decode()
    assert "cp.async.cg" in ptx and "ld.global" not in ptx
    assert set(re.findall(r"st\.global\.(v\d)?", ptx)) == {"v4"}
