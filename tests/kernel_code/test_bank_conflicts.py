"""No main loop loses a turn to a conflict between banks of shared memory. The emulator counts them.

Doubling a kernel's depth adds turns of its main loop and nothing else, so it must add accesses and no conflicts.
"""

import dataclasses
import itertools

import pytest
import torch

from _hpex_kernels.moe.problem import Sizes
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._cases.case import DTYPES, Sample, labelled
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.attention.cases.forward import Shape
from hpex_hidet._ops.ctc import cases as ctc
from hpex_hidet._ops.fp8_attention import cases as fp8_attention
from hpex_hidet._ops.fp8_cast import cases as fp8_cast
from hpex_hidet._ops.fp8_gemm import cases as fp8_gemm
from hpex_hidet._ops.linear import product as linear_product
from hpex_hidet._ops.moe.cases import samples as moe
from watching import watch

fp32, bf16, fp16 = DTYPES
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2


def prompt(head, dtype, *rest, cases=attention, **keywords):
    return "attention", lambda n: cases.sample(Shape(1, 1, 1, 128, 256 * n, head), dtype, *rest, **keywords)


def decoding(head, dtype, *rest, cases=attention):
    """With so many heads, the keys are cut into as many parts at either depth."""
    return "attention_decode", lambda n: cases.sample(Shape(1, 32, 16, 1, 256 * n, head), dtype, *rest)


def key_sweep(head, dtype, *rest, **keywords):
    def case(n):
        return attention_training.sample(Shape(1, 4, 4, 128 * n, 128, head), dtype, *rest, **keywords)

    return "attention_backward_keys", case


def query_sweep(head, dtype):
    return "attention_backward_queries", lambda n: attention_training.sample(Shape(1, 1, 1, 128, 128 * n, head), dtype)


def product(rows, columns, layout, **keywords):
    return "gemm", lambda n: fp8_gemm.sample((rows, 1024 * n, columns), layout, **keywords)


def layer(rows, dtype, layout):
    def multiply(a, b):
        return linear_product(a.T if layout[0] == "T" else a, b.T if layout[1] == "T" else b, None, dtype)

    def case(n):
        shapes = [(rows, 512 * n)[:: -1 if layout[0] == "T" else 1], (512 * n, 528)[:: -1 if layout[1] == "T" else 1]]
        return Sample(layout, multiply, multiply, lambda make: [make.normal(*shape, dtype=dtype) for shape in shapes])

    return "gemm", case


def evenly_routed(sizes, dtype, **keywords):
    """A sample's own ids depend on its sizes, and they decide how many rows an epilogue has."""
    case = moe.sample(sizes, dtype, **keywords)

    def arguments(make):
        x, ids, *rest = case.arguments(make)
        return x, torch.arange(ids.numel()).view_as(ids) % sizes.experts, *rest

    return dataclasses.replace(case, arguments=arguments)


def up(tokens, dtype, **keywords):
    return "project_up", lambda n: evenly_routed(Sizes(tokens, 2, 3, 512 * n, 64), dtype, **keywords)


def down(tokens, dtype, **keywords):
    return "project_down", lambda n: evenly_routed(Sizes(tokens, 2, 3, 64, 512 * n), dtype, **keywords)


def back(stage, tokens=75, hidden=0, inner=0):
    """The size that is given grows."""

    def case(n):
        sizes = Sizes(tokens * (1 if hidden or inner else n), 2, 3, hidden * n or 64, inner * n or 64)
        return evenly_routed(sizes, bf16, trained=True)

    return stage, case


QUICK = {
    "attention, bf16": prompt(128, bf16),
    "decode, bf16": decoding(128, bf16),
    "backward by keys, bf16": key_sweep(128, bf16),
    "GEMM, NT": product(200, 264, "NT", scales="row and column", has_bias=True),
    "experts, up": up(150, bf16),
    "experts, down": down(150, bf16),
}
THOROUGH = {
    **{f"attention, {head} wide": prompt(head, fp16) for head in (32, 64, 80, 256, 512)},
    **{f"decode, {head} wide": decoding(head, fp16) for head in (32, 64, 80, 256)},
    **{f"backward by keys, {head} wide": key_sweep(head, fp16) for head in (32, 64, 80, 256)},
    "attention, fp32": prompt(64, fp32),
    **{
        f"attention, {head} wide, {mask} mask": prompt(head, bf16, mask)
        for head, mask in itertools.product((64, 128), ("lowest", "scattered", "bias", "padding"))
    },
    "attention, dropout": prompt(64, bf16, cases=attention_training, dropout_p=0.1),
    "attention, unaligned": prompt(37, bf16),
    "attention, FP8": prompt(128, e4m3, cases=fp8_attention),
    "attention, FP8, 64 wide": prompt(64, e4m3, cases=fp8_attention),
    "decode, fp32": decoding(128, fp32),
    "decode, masked": decoding(64, bf16, "padding"),
    "decode, FP8": decoding(128, e4m3, cases=fp8_attention),
    "decode, FP8, 64 wide": decoding(64, e4m3, cases=fp8_attention),
    "backward by keys, fp32": key_sweep(64, fp32),
    "backward by keys, masked with dropout": key_sweep(64, bf16, "lowest", dropout_p=0.1),
    "backward by queries, bf16": query_sweep(128, bf16),
    "backward by queries, fp32": query_sweep(64, fp32),
    **{f"GEMM, {layout}": product(144, 272, layout) for layout in ("NN", "TN", "TT")},
    **{f"GEMM of few rows, {layout}": product(16, 512, layout) for layout in ("NT", "NN", "TN")},
    "GEMM of few tiles": product(64, 256, "NT"),  # still enough that the depth is not split
    **{
        f"linear, {rows} rows, {dtype}, {layout}": layer(rows, dtype, layout)
        for dtype in (fp32, bf16)
        for rows, layout in ((8, "NT"), (8, "NN"), (48, "NT"), (144, "TN"))
    },
    "experts, few rows": up(4, bf16),
    "experts, few rows, down": down(4, bf16),
    "experts, transposed": up(150, bf16, permuted=False),
    "experts, transposed, down": down(150, bf16, permuted=False),
    "experts, few rows, transposed": up(4, bf16, permuted=False),
    "experts, fp32": up(150, fp32),
    "experts, fp32, transposed": up(150, fp32, permuted=False),
    "experts, back through down": back("back_through_down", hidden=512),
    "experts, back through up": back("back_through_up", inner=512),
    "experts' matrix gradients": back("sum_outer_products", tokens=384),
    "experts' peaks": ("peak_of_tile", up(70, bf16, measured=True)[1]),
}


def check_loop(name, case, arch, pick=lambda space: space[0]):
    stage = f"hidet_{name}"
    with deterministic_mode(name == "attention_backward_queries"):  # otherwise the sweep by keys does it all
        shallow, deep = (watch(case(n), arch, pick) for n in (1, 2))
    assert shallow.builds == deep.builds
    assert deep.shared_accesses[stage] > shallow.shared_accesses[stage] > 0
    assert deep.bank_conflicts[stage] == shallow.bank_conflicts[stage], [build.schedule for build in deep.builds]


@pytest.mark.parametrize(
    ("stage", "case"),
    [
        *(pytest.param(*loop, id=name) for name, loop in QUICK.items()),
        *(pytest.param(*loop, id=name, marks=pytest.mark.slow) for name, loop in THOROUGH.items()),
    ],
)
def test_a_deeper_product_has_no_more_conflicts(stage, case):
    check_loop(stage, case, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *((name, "sm_90") for name in [*QUICK, "GEMM, TN", "GEMM of few rows, NT", "experts, few rows"]),
        *itertools.product(["GEMM, NT", "GEMM, TN"], ["sm_80", "sm_89"]),  # each has other instructions for FP8
    ],
)
def test_nor_has_it_under_any_other_schedule(name, arch):
    sizes = [1]
    for turn in itertools.takewhile(lambda turn: turn < max(sizes), itertools.count()):

        def pick(space, turn=turn):
            sizes.append(len(space))
            return space[turn % len(space)]

        check_loop(*(QUICK | THOROUGH)[name], arch, pick)


@pytest.mark.parametrize(
    "case",
    [
        fp8_cast.hybrid((150, 584), bf16),
        pytest.param(fp8_cast.hybrid((256, 256), fp32), marks=pytest.mark.slow),
        pytest.param(fp8_cast.hybrid((131, 77), bf16), marks=pytest.mark.slow),
        pytest.param(labelled(ctc.SAMPLES, "[170, 2, 29], 70 labels, bf16, none"), marks=pytest.mark.slow),
        pytest.param(
            labelled(ALL_CASES["sparse"].samples, "permute 1D, 9,000 int64 in [3000] skewed, fp32 weights"),
            marks=pytest.mark.slow,
        ),
        pytest.param(labelled(ALL_CASES["rms_norm"].samples, "[5, 3584] fp16"), marks=pytest.mark.slow),
        pytest.param(labelled(ALL_CASES["softmax"].samples, "[3, 4096] fp16"), marks=pytest.mark.slow),
        pytest.param(ALL_CASES["cross_entropy"].simplest, marks=pytest.mark.slow),
    ],
    ids=lambda case: case.label,
)
def test_transposes_scans_and_reductions_have_none_at_all(case):
    watcher = watch(case)
    assert watcher.shared_accesses.total() > 0
    assert not +watcher.bank_conflicts


@pytest.mark.slow
def test_the_count_sees_the_conflicts_of_a_histogram():
    """The embedding's sort counts digits in shared memory, so its data choose the banks. No layout can help that."""
    assert watch(ALL_CASES["embedding"].simplest).bank_conflicts["hidet_count_digits"] > 0
