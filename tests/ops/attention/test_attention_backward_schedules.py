"""The CUDA schedules of attention's training passes: right in the emulator, and free of spills under NVRTC."""

import dataclasses
import itertools
import re

import pytest
import torch

from _hpex_kernels.attention.problem import MAX_HEAD, Problem, Sizes
from _hpex_kernels.attention.schedule import BACKWARD, FORWARD
from _hpex_kernels.kernel import Target
from helpers import assert_accurate, far_apart, quick_first
from hpex_hidet import functional
from hpex_hidet._cases.accuracy import outputs_start_as_nan
from hpex_hidet._cases.case import DTYPES, Inputs, Sample
from hpex_hidet._ops.attention import call, reference
from hpex_hidet._ops.attention.cases.forward import Shape, plain
from hpex_hidet._ops.attention.cases.training import QKV, probabilities_sample, sample
from hpex_hidet._runtime import compiler, events, nvrtc, plans
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.kernels import FusedSDPA
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule, run_two_schedules

fp32, bf16, fp16 = DTYPES


@pytest.fixture(params=["atomics", "deterministic"])
def mode(request):
    if request.param == "atomics":
        request.getfixturevalue("atomics")
    return request.param


def training(head, value_head, dtype, mask="", causal=False, tokens=(135, 150), **keywords):
    """Whole and partial tiles of queries and of keys, in two heads that share their keys."""
    return sample(Shape(1, 2, 1, *tokens, head, value_head), dtype, mask, causal, **keywords)


def run_default(case, arch, orders):
    return run_schedule(case, lambda space: space[0], [plans.emulator(arch, order) for order in orders])


BY_ARCH = [
    ("sm_90", training(128, 128, bf16, causal=True)),
    ("sm_80", training(64, 64, fp16, "lowest", tokens=(150, 150), dropout_p=0.2, sliding_window=40)),
    ("sm_86", training(37, 150, fp32, "bias", causal=True, tokens=(70, 45), mask_gradient=True)),
]
HEADS = [(1, 1), (32, 32), (40, 56), (96, 96), (120, 104), (127, 129), (192, 128), (256, 256), (8, 264), (511, 509)]
FEATURES = [
    {"causal": True},
    {"mask": "padding", "dropout_p": 0.1},
    {"sliding_window": 30},
    {"mask": "lowest", "mask_gradient": True},
    {"mask": "scattered", "causal": True, "dropout_p": 0.4, "cu_seqlens": [0, 3, 50, 50, 70]},
    {"mask": "bias"},
]
THOROUGH = [
    *(training(head, head, bf16, causal=causal) for head in (64, 128) for causal in (False, True)),
    *(training(head, head, bf16, causal=True, dropout_p=0.1) for head in (64, 128)),
    *(training(head, head, bf16, causal=True, tokens=(150, 150), sliding_window=9) for head in (64, 128)),
    *(
        training(*heads, dtype or (bf16, fp16)[i % 2], tokens=(70 + i, 70 + i), **FEATURES[(i + 3 * j) % 6])
        for (i, heads), (j, dtype) in itertools.product(enumerate(HEADS), enumerate([fp32, None]))
    ),
    probabilities_sample(Shape(1, 2, 1, 135, 150, 128), fp16, "bias"),
    training(3, 3, fp32, causal=True, tokens=(70, 70)),
]
SETTINGS = [  # an odd number of them, so that each meets both float32 and the 16-bit dtypes
    ("atomics", "sm_90"),
    ("deterministic", "sm_80"),
    ("atomics", "sm_80"),
    ("deterministic", "sm_90"),
    ("atomics", "sm_86"),
]


def without_dq_of_one_channel(case):
    """Its terms cancel, so the rule's bound would hang on the host's BLAS. The next test holds it to its terms."""
    return dataclasses.replace(case, gradients=(1, 2)) if "1/1] fp32" in case.label else case


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_dq_of_one_channel_errs_by_a_few_roundings_of_its_terms(seed, backend):
    q, k, v, grad = Inputs("cuda" if backend == "cuda" else "cpu", seed).normal(4, 1, 2, 70, 1)

    def dq(attend, q, *rest):
        *keys_and_values, grad = rest
        return torch.autograd.grad(attend(q.requires_grad_(), *keys_and_values), q, grad)[0]

    exact = dq(torch.nn.functional.scaled_dot_product_attention, *(x.double() for x in (q, k, v, grad)))
    terms = ((q @ k.mT).softmax(-1) * (grad @ v.mT).abs()) @ k.abs()
    error = dq(functional.scaled_dot_product_attention, q.clone(), k, v, grad) - exact
    assert error.abs().max() <= 4 * torch.finfo(torch.float32).eps * terms.max()


@pytest.mark.parametrize(
    ("arch", "case"),
    quick_first(BY_ARCH),
    ids=lambda value: getattr(value, "label", value),
)
def test_schedules_are_right_in_every_order(arch, case, mode):
    builds = run_two_schedules(case, emulated(arch, range(3)))
    assert {build.problem.deterministic for build in builds if build.kernel is BACKWARD} == {mode == "deterministic"}
    assert_no_spills(builds, arch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "mode", "arch"),
    [(without_dq_of_one_channel(case), *setting) for case, setting in zip(THOROUGH, itertools.cycle(SETTINGS))],
    indirect=["mode"],
    ids=lambda value: getattr(value, "label", value),
)
def test_schedules_of_every_width_fit_their_registers(case, mode, arch):
    assert_no_spills(run_two_schedules(case, emulated(arch)), arch)


@pytest.mark.slow
def test_every_schedule(atomics):
    assert_no_spills(run_every_schedule(training(64, 64, bf16, causal=True), emulated("sm_90")), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [fp32, bf16], ids=str)
def test_the_widest_heads_train_in_the_least_shared_memory(dtype, mode):
    case = training(MAX_HEAD, MAX_HEAD, dtype, tokens=(40, 40), dropout_p=0.1, sliding_window=20)
    assert_no_spills(run_two_schedules(case, emulated("sm_86", range(3))), "sm_86")


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_head_size_has_schedules_that_fit(arch):
    target, widths = Target("cuda", arch, SHARED_BYTES[arch]), [*range(1, MAX_HEAD, 31), MAX_HEAD]
    features = {"spans": True, "dropout": True, "keeps": "scores", "deterministic": True}
    for dtype, head, value_head in itertools.product(("float32", "float16"), widths, widths):
        problem = Problem(dtype, head, value_head, None, False, True, **features)
        assert dtype == "float32" or all(tiles.keys >= 32 for tiles in BACKWARD.space(problem, target))  # 64-byte rows
        forward = [tiles.forward_bytes(problem) for tiles in FORWARD.space(problem, target)]
        backward = [tiles.shared_bytes(problem) for tiles in BACKWARD.space(problem, target)]
        assert forward and backward and max(forward + backward) <= target.shared_bytes


def with_spans(make_spans, shape):
    def arguments(make):
        q, k, v = sample(shape, bf16).arguments(make)[:3]
        return q, k, v, make_spans(make).int()

    def ours(q, k, v, spans):
        return call.prepare(q, k, v, None, spans, False, None, 0.0, True).output()

    def exact(q, k, v, spans):
        return reference.forward(q, k, v, None, spans, None, False, shape.head**-0.5, 0.0)

    return Sample("spans", ours, exact, arguments, QKV)


def test_spans_may_hold_anything(mode):
    def make_spans(make):
        spans = make.integers(2, 2, 200, 2, below=400) - 50
        spans[0, 0, :130] = torch.tensor([9, 9])  # a whole tile sees nothing
        spans[0, 1, :140] = torch.tensor([290, 299])  # a later tile sees earlier keys
        spans[1, 0, :3] = torch.tensor([[-(2**31), 2**31 - 1], [2**31 - 1, -(2**31)], [2**31 - 1, 2**31 - 1]])
        return spans

    run_default(with_spans(make_spans, Shape(2, 2, 1, 200, 300, 32)), "sm_90", range(3))


def test_the_search_for_spans_passes_more_tiles_than_a_warp_has_lanes(atomics):
    """Enough keys that they are not split, and only the last of 35 tiles of queries sees most of them."""

    def make_spans(make):
        spans = torch.tensor([0, 5]).repeat(2200, 1)
        spans[-3:, 1] = 800
        return spans

    run_default(with_spans(make_spans, Shape(1, 1, 1, 2200, 800, 32)), "sm_90", [2])


def test_tiles_outside_the_spans_are_never_read(mode):
    """A weight of 0 would not hide a NaN."""
    case = with_spans(lambda make: torch.tensor([128, 256]).repeat(70, 1), Shape(1, 2, 1, 70, 400, 32))

    def poisoned(q, k, v, spans):
        outside = torch.zeros(400, 1, dtype=bf16)
        outside[:128] = outside[256:] = torch.nan
        return case.function(q, k + outside, v + outside, spans)

    run_default(dataclasses.replace(case, function=poisoned), "sm_90", [0])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_few_heads_of_keys_are_split_among_blocks(arch, atomics):
    shape = Shape(1, 9, 1, 150, 140, 40, 24)
    _, build = run_default(sample(shape, fp16, causal=True), arch, range(3))
    assert build.schedule.splits(Sizes(1, 1, 9, 150, 140), plans.emulator(arch).processors()) > 2


@pytest.mark.parametrize(("dtype", "size", "scale"), [(bf16, 1, 0.0), (bf16, 1, -0.2), (fp16, 1e4, 3.0)], ids=str)
def test_any_scale_and_any_size_of_logit(dtype, size, scale, atomics):
    def arguments(make):
        q, k = (make.normal(1, 2, tokens, 64, dtype=dtype, scale=size) for tokens in (40, 140))
        return q, k, make.normal(1, 2, 140, 64, dtype=dtype), make.booleans(40, 140), 0.0, False, scale

    run_default(Sample("scaled", FusedSDPA.apply, plain, arguments, QKV), "sm_90", [0])


def test_rows_may_lie_far_apart(mode):
    def arguments(make):
        return *(far_apart(make.normal(1, 2, 3, 128, dtype=bf16)) for _ in "qkv"), None, 0.0, True

    case = Sample("far apart", FusedSDPA.apply, plain, arguments, QKV)
    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(case, Inputs("cpu"), far_apart(Inputs("cpu", seed=1).normal(1, 2, 3, 128, dtype=bf16)))


def test_deterministic_gradients_do_not_depend_on_the_order_of_blocks():
    case, results = training(32, 32, fp32, tokens=(260, 140)), []
    qkv = [tensor.requires_grad_() for tensor in case.arguments(Inputs("cpu"))[:3]]
    for order in range(3):
        with plans.override(host=plans.emulator("sm_90", order)), outputs_start_as_nan():
            out = case.function(*qkv)
            results.append(torch.cat([g.flatten() for g in torch.autograd.grad(out, qkv, out.detach())]))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("deterministic", [False, True])
def test_scratch_grows_no_faster_than_the_sequence(deterministic):
    problem = Problem("bfloat16", 64, 64, "bool", False, True, spans=True, dropout=True, deterministic=deterministic)
    tiles = BACKWARD.space(problem, Target("cuda", "sm_90", SHARED_BYTES["sm_90"]))[0]
    short, long = (Sizes(1, 2, 4, tokens, tokens) for tokens in (2048, 20480))
    floats = [tiles.scratch_floats(problem, sizes, tiles.splits(sizes, 132)) for sizes in (short, long)]
    assert floats[1] <= 10 * floats[0]


@pytest.mark.parametrize(("deterministic", "atomics"), [(False, {"red.global.add.v4.f32"}), (True, set())])
def test_only_the_default_program_has_atomics(deterministic, atomics):
    problem = Problem("bfloat16", 128, 128, None, True, True, deterministic=deterministic)
    target = Target("cuda", "sm_90", SHARED_BYTES["sm_90"])
    source = compiler.compiled(events.Build(BACKWARD, problem, BACKWARD.space(problem, target)[0], target)).source
    ptx = nvrtc.compile_source(source, compiler.flags(target), "PTX")[0].decode()
    assert set(re.findall(r"\b(?:red|atom)\.[\w.]+", ptx)) == atomics
