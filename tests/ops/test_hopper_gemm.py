"""The FP8 GEMM for sm_90a: right in the emulator, and compiled with nothing spilled or serialised."""

import dataclasses

import pytest
import torch

from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.gemm.schedule import GEMM
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from helpers import recorded
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.fp8_gemm.cases import e4m3, e5m2, sample
from hpex_hidet._runtime import events, plans
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.gaudi._operators.fp8_gemm import fp8_gemm_v2
from schedules import run_hopper_schedules

fp32, bf16, fp16 = DTYPES
HOPPER = Target("cuda", "sm_90a", SHARED_BYTES["sm_90a"])

# More tiles than the emulator has multiprocessors, every edge ragged, and enough depth to go round the pipe.
LARGE = sample((264, 650, 272), scales="row and column", has_bias=True)
FEW_TILES = sample((70, 1190, 328), "NT", (e5m2, e4m3), fp16)


def is_hoppers(schedule):
    return isinstance(schedule, HopperTiling)


@pytest.fixture
def whole():
    """Makes small odd numbers, whose products and sums are exact."""
    make = Inputs("cpu")
    return lambda *shape, dtype=e4m3: (2 * make.integers(*shape, below=4) - 3.0).to(dtype)


def product(a, b, a_scale=None, b_scale=None, bias=None, addend=None, dtype=bf16, on_hopper=True):
    with plans.override(host=plans.emulator("sm_90a", 2)), recorded(events.Launched) as launches:
        result = fp8_gemm_v2(a, False, b, False, addend, dtype, a_scale, b_scale, bias, addend is not None)
    assert is_hoppers(launches[-1].build.schedule) == on_hopper
    return result


def test_the_default_is_right_in_every_order():
    assert not run_hopper_schedules(LARGE, is_hoppers, most=1)


@pytest.mark.slow
@pytest.mark.parametrize("case", [LARGE, FEW_TILES], ids=["large", "few tiles"])
def test_every_schedule(case):
    assert not run_hopper_schedules(case, is_hoppers)


@pytest.mark.slow
def test_float32_results_with_every_term_meet_in_banks_only_on_their_way_out():
    options = {"scales": "row and column", "has_bias": True, "accumulate": True}
    shallow, deep = (
        run_hopper_schedules(sample((136, depth, 260), "NT", (e4m3, e5m2), fp32, **options), is_hoppers, [1], most=1)
        for depth in (16, 400)
    )
    assert shallow == deep


def check_exactly(a, b, a_scale, b_scale, bias):
    """With the dtypes of `LARGE`, and so its program."""
    expected = a.float() @ b.float() * a_scale * b_scale + bias
    assert torch.equal(product(a, b, a_scale, b_scale, bias.to(bf16)), expected.to(bf16))


@pytest.mark.parametrize(
    ("a_scale", "b_scale", "bias"),
    [((1,), (1,), (24, 1)), ((2, 3, 1, 1), (3, 24, 1), (2, 1, 1, 40)), ((24, 40), (2, 1, 1, 40), (2, 3, 24, 40))],
    ids=str,
)
def test_operands_and_terms_broadcast(a_scale, b_scale, bias, whole):
    terms = (whole(*shape, dtype=fp32) for shape in (a_scale, b_scale, bias))
    check_exactly(whole(2, 1, 24, 48), whole(3, 40, 48).mT, *terms)


@pytest.mark.parametrize(
    "operands",
    [
        lambda whole: (whole(4, 40, 64)[:, ::2, 16:48], whole(4, 8, 48)[..., 16:].mT),
        lambda whole: (whole(4, 1, 32).expand(-1, 20, -1), whole(4, 1, 32).expand(-1, 8, -1).mT),
        lambda whole: (whole(4, 17, 3), whole(4, 8, 3).mT),
        lambda whole: (whole(2048 + 130, 16), whole(8, 16).mT),
    ],
    ids=["slices", "repeated lines", "three terms", "two bands"],
)
def test_awkward_operands(operands, whole):
    check_exactly(*operands(whole), *whole(3, 1, dtype=fp32))


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
def test_staggered_consumers_meet_once_a_tile_at_any_depth(stages, whole):
    """Six tiles for four blocks."""
    check_exactly(whole(6, 72, 128 * stages), whole(6, 8, 128 * stages).mT, *whole(3, 1, dtype=fp32))


def test_a_long_sum_keeps_its_small_terms():
    """Left in the tensor cores' 14 bits, a sum that starts with 448 * 448 would drop each later 1."""
    a = torch.ones(4, 17, 1024)
    a[..., :128] = 0
    a[..., 0] = 448
    a = a.to(e4m3)
    check_exactly(a, a[:, :8].mT, *torch.tensor([[1.0], [1.0], [-448.0 * 448]]))


@pytest.mark.slow
def test_only_a_large_product_transposes_its_operands(whole):
    a, b, terms = whole(20, 2048).mT, whole(20, 2048), whole(3, 1, dtype=fp32)
    check_exactly(a, b, *terms)
    assert torch.equal(product(a[:32], b[:, :32], on_hopper=False), (a[:32].float() @ b[:, :32].float()).to(bf16))


@pytest.mark.slow
def test_a_scale_that_is_a_number(whole):
    a, b = whole(20, 32), whole(8, 32).mT
    assert torch.equal(product(a, b, 0.5, 6.0), (3 * a.float() @ b.float()).to(bf16))


@pytest.mark.slow
def test_a_depth_of_zero_leaves_the_bias(whole):
    bias = whole(8, dtype=bf16)
    result = product(whole(20, 16)[:, :0], whole(8, 16)[:, :0].mT, bias=bias, on_hopper=False)
    assert torch.equal(result, bias.expand(20, -1))


SERVED = Problem("float8_e4m3fn", "float8_e4m3fn", True, True, None, None, None, None, "bfloat16", False, False, True)


@pytest.mark.parametrize("problem", [SERVED, SERVED._replace(few_tiles=True)], ids=["large", "few tiles"])
def test_they_are_opt_in_and_then_the_default(problem):
    space, plain = (GEMM.space(problem, dataclasses.replace(HOPPER, arch=arch)) for arch in ("sm_90a", "sm_90"))
    assert is_hoppers(space[0])
    assert [schedule for schedule in space if not is_hoppers(schedule)] == plain


@pytest.mark.parametrize("field", ["a_along_depth", "b_along_depth", "aligned", "few_rows"])
def test_other_problems_keep_their_schedules(field):
    problem = SERVED._replace(**{field: not getattr(SERVED, field)})
    assert GEMM.space(problem, HOPPER) == GEMM.space(problem, dataclasses.replace(HOPPER, arch="sm_90"))
