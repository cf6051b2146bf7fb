"""The CPU's matrix product, through the FP8 GEMM and the mixture of experts.

The operands are small integers, so every order of summing gives the same bits. Each ends at a page that cannot be read.
"""

import itertools

import pytest
import torch
from hypothesis import strategies as st

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.matmul.tiling import tilings
from helpers import before_guard_page, far_apart, property_test
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES
from hpex_hidet._runtime import plans
from hpex_hidet.gaudi._operators.fp8_gemm import fp8_gemm_v2
from modelled_cpus import Modelled
from schedules import covering

fp32, bf16, fp16 = DTYPES
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
ARCHS = "avx2", "avx512", "avx512_bf16"
LAYOUTS = "NT", "NN", "TN", "TT"
FORMATS = {"NT": (e4m3, e4m3), "NN": (e5m2, e5m2), "TN": (e5m2, e4m3), "TT": (e4m3, e5m2)}
SCHEDULES = range(len(tilings(Target("cpu", "avx2"))))


def integers(rows, columns, dtype, transposed=False):
    """A matrix with NaN between its lines."""
    lines, items = (columns, rows) if transposed else (rows, columns)
    values = torch.randint(-2, 3, (lines, 3 + items), generator=torch.Generator().manual_seed(lines * items)).float()
    values[:, :3] = torch.nan
    matrix = before_guard_page(values.to(dtype))[:, 3:]
    return matrix.T if transposed else matrix


def multiply(a, b):
    return fp8_gemm_v2(a, False, b, False, None, fp32)


def check_product(layout, rows, depth, columns):
    a = integers(rows, depth, FORMATS[layout][0], layout[0] == "T")
    b = integers(depth, columns, FORMATS[layout][1], layout[1] == "T")
    assert torch.equal(multiply(a, b), a.float() @ b.float()), (rows, depth, columns)


def check_every_code(layout, rows):
    """Each code of B meets a one, and no other code but zero."""
    formats = FORMATS[layout]
    codes = torch.zeros(256, 256, dtype=torch.uint8).diagonal_scatter(torch.arange(256).byte()).view(formats[1])
    a = torch.ones(256, rows).to(formats[0]).T if layout[0] == "T" else torch.ones(rows, 256).to(formats[0])
    result = multiply(a, codes.T if layout[1] == "T" else codes)
    torch.testing.assert_close(result, codes.float().diagonal().expand(rows, 256), rtol=0, atol=0, equal_nan=True)


def check_mixture(dtype, permuted, counts, hidden, inner):
    """Expert i has `counts[i]` tokens. Each token's second id names no expert."""
    chosen = torch.repeat_interleave(torch.tensor(counts))
    chosen = chosen[torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))]
    ids = torch.stack([chosen, torch.where(chosen % 2 == 0, -(2**63), len(counts))], 1)
    x, shares = integers(len(ids), hidden, dtype), torch.full(ids.shape, 2**-8, dtype=dtype)
    gate, up, down = (
        [integers(rows + extra + i, columns, dtype)[extra + i :] for i in range(len(counts))]
        for extra, (rows, columns) in enumerate([(inner, hidden), (inner, hidden), (hidden, inner)])
    )
    if not permuted:
        gate, up, down = ([before_guard_page(one.T).T for one in matrices] for matrices in (gate, up, down))
    expected = torch.empty(x.shape, dtype=dtype)
    for i in range(len(counts)):
        rows = x[chosen == i].double()
        gated = ((rows @ gate[i].double().T).relu() * (rows @ up[i].double().T)).to(dtype)
        expected[chosen == i] = (gated.double() @ down[i].double().T * 2**-8).to(dtype)
    assert torch.equal(functional.mixture_of_experts(x, ids, shares, gate, up, down, activation="relu"), expected)


def sizes(*edges):
    return st.builds(int.__add__, st.sampled_from(edges), st.integers(0, 9))


@pytest.mark.parametrize("layout", ["NT", pytest.param("NN", marks=pytest.mark.slow), "TN"])
@property_test(rows=sizes(2, 2, 12, 284), depth=sizes(2, 12, 250, 1020), columns=sizes(2, 60, 250, 2044))
def test_any_size(layout, rows, depth, columns):
    check_product(layout, rows, depth, columns)


@pytest.mark.parametrize("rows", [1, 40])
def test_every_code_is_widened_exactly(rows):
    check_every_code("NT", rows)


@pytest.mark.parametrize("rows", [3, 20])
def test_lines_past_32_bits(rows):
    a, b = integers(rows, 40, e4m3), integers(40, 5, e4m3, transposed=True)
    assert torch.equal(multiply(a, far_apart(b, -1)), a.float() @ b.float())


def test_experts_of_very_different_sizes():
    check_mixture(bf16, True, [1, 0, 600, 2, 7, 0, 9, 31, 4], 70, 131)


@pytest.mark.parametrize("threads", [1, 7])
def test_the_bits_do_not_depend_on_the_threads(threads):
    a, b = torch.randn(300, 700).to(e4m3), torch.randn(500, 700).to(e4m3).T
    expected, before = multiply(a, b), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(multiply(a, b), expected)
    finally:
        torch.set_num_threads(before)


def scheduled(arch, schedule):
    return plans.override(host=Modelled(arch), chooser=covering(schedule))


# Each turn meets each instruction set, and each of those meets every layout.
@pytest.mark.slow
@pytest.mark.parametrize(("arch", "schedule"), list(itertools.product(ARCHS, SCHEDULES)))
def test_every_schedule_of_the_product(arch, schedule):
    layout = LAYOUTS[(schedule + ARCHS.index(arch)) % len(LAYOUTS)]
    with scheduled(arch, schedule):
        for shape in [(1, 4200, 21), (2, 77, 70), (7, 1100, 37), (15, 530, 150), (16, 3, 2100)]:
            check_product(layout, *shape)
        check_every_code(layout, 3)
        check_every_code(layout, 14)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "schedule"), list(itertools.product(ARCHS, SCHEDULES)))
def test_every_schedule_of_the_mixture(arch, schedule):
    forms = [(bf16, True), (bf16, False), (fp32, True), (fp16, False)]
    with scheduled(arch, schedule):
        form = forms[(schedule + ARCHS.index(arch)) % len(forms)]
        check_mixture(*form, [1, 0, 2, 3, 7, 9, 20], 1050, 70)
        check_mixture(*form, [301, 17], 21, 290)
