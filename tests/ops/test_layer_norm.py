"""LayerNorm, and what both norms do with a residual and an offset."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, quick_first, recorded, views
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, Inputs, Sample
from hpex_hidet._ops import rms_norm
from hpex_hidet._ops.layer_norm.cases import fused, plain, sample
from hpex_hidet._ops.rms_norm.cases import with_residual
from hpex_hidet._runtime import events
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules

fp32, bf16, fp16 = DTYPES
WITH_RESIDUAL = {"layer_norm": sample((70, 64), bf16, residual=bf16), "rms_norm": with_residual((70, 64), bf16, bf16)}


def stacked(case):
    """So that a gradient comes through each of the two results."""

    def stack(function):
        return lambda *arguments: torch.stack(function(*arguments))

    return replace(case, function=stack(case.function), reference=stack(case.reference))


@pytest.mark.parametrize("mean", [1e4, -3e6])
def test_a_large_mean_costs_no_accuracy(mean, make):
    x, weight, bias, grad = make.normal(9, 768) + mean, make.normal(768), make.normal(768), make.normal(9, 768)

    def results(function, *arguments):
        y = function(*(leaves := [argument.detach().requires_grad_() for argument in arguments]))
        return [result.float() for result in (y, *torch.autograd.grad(y, leaves, grad.to(y.dtype)))]

    exact = results(plain, x.double() - mean, weight.double(), bias.double())
    torch.testing.assert_close(results(fused, x, weight, bias), exact, rtol=1e-6, atol=3e-6)


def test_a_constant_row_gives_the_bias(make):
    x, weight, bias = make.normal(40, 1, scale=1e6).repeat(1, 768), make.normal(768), make.normal(768)
    torch.testing.assert_close(fused(x, weight, bias), bias.expand_as(x))


def test_special_values_land_where_torch_puts_them(make):
    x, weight, bias = make.normal(5, 768), make.normal(768), make.normal(768)
    x[0, 3], x[1, 767], x[2], x[3, 0] = math.nan, math.inf, 0, -math.inf
    assert_accurate(Sample("special", fused, plain, lambda m: (x, weight, bias)), make)


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), strided=st.sampled_from([0, 3]))
def test_any_layout(view, strided, make):
    def arguments(m):
        x, residual = (view(m, 64, bf16) if i == strided else view(m, 64, bf16).contiguous() for i in (0, 3))
        return x, m.normal(128, dtype=bf16)[::2], m.normal(128, dtype=bf16)[::2], residual

    assert_accurate(replace(stacked(WITH_RESIDUAL["layer_norm"]), arguments=arguments), Inputs(make.device))


@pytest.mark.parametrize("name", WITH_RESIDUAL)
def test_both_results_have_gradients_in_one_pass(name, make):
    with recorded(events.Launched) as launches:
        assert_accurate(stacked(WITH_RESIDUAL[name]), make)
    assert len(launches) == 2


@pytest.mark.parametrize("name", WITH_RESIDUAL)
def test_the_sum_is_torchs_and_is_all_that_is_saved(name, make):
    case, saved = WITH_RESIDUAL[name], []
    x, *parameters, residual = (argument.requires_grad_() for argument in case.arguments(make))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        y, summed = case.function(x, *parameters, residual)
    assert saved == [tensor.data_ptr() for tensor in (summed, *parameters)]
    assert torch.equal(summed, x + residual)
    assert torch.equal(y, case.function(summed, *parameters, torch.zeros_like(x))[0])  # it is rounded first
    grad = make.normal(*x.shape, dtype=bf16)
    assert all(torch.equal(one, grad) for one in torch.autograd.grad(summed, (x, residual), grad))


def test_offsets_beyond_32_bits(make):
    x, weight, bias, residual = sample((3, 64), bf16, residual=bf16).arguments(make)

    def results(x, residual):
        outputs = fused(x.requires_grad_(), weight, bias, residual)
        return *outputs, *torch.autograd.grad(outputs, x, (residual, residual))

    assert all(map(torch.equal, results(far_apart(x), far_apart(residual)), results(x, residual)))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_empty_tensors(shape, make):
    x, weight, bias, residual = (one.requires_grad_() for one in sample(shape, fp32, residual=fp32).arguments(make))
    sum(fused(x, weight, bias, residual)).sum().backward()
    assert x.grad.shape == residual.grad.shape == shape
    assert not weight.grad.any() and not bias.grad.any()


def test_gemmas_offset_is_added_in_float32(make):
    def gemma(x, weight):
        wide = x.to(torch.promote_types(x.dtype, fp32))
        return (torch.rms_norm(wide, (64,), None, 1e-6) * (1 + weight.to(wide.dtype))).to(x.dtype)

    def ours(x, weight):
        return rms_norm.general(x, weight, None, 1e-6, x.dtype, offset=1.0)

    assert_accurate(Sample("Gemma", ours, gemma, lambda m: (m.normal(9, 64), m.normal(64, dtype=bf16)), (0, 1)), make)


@pytest.mark.slow
@pytest.mark.parametrize("absent", [1, 2], ids=["weight", "bias"])
def test_one_parameter_alone(absent, make):
    case = sample((9, 72), fp32)
    arguments = [None if position == absent else one for position, one in enumerate(case.arguments(make))]
    assert_accurate(replace(case, arguments=lambda m: arguments, gradients=(0, 3 - absent)), make)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(32768, 64), (1, 2**20)])
def test_long_sums_keep_float32s_accuracy(shape):
    assert_accurate(sample(shape, fp32), Inputs("cpu"))


def test_dtypes_are_torchs_under_autocast(make):
    x, weight = make.normal(0, 8, dtype=bf16), make.normal(8)
    with torch.autocast(make.device.type, bf16):
        assert fused(x, weight, weight).dtype == torch.nn.functional.layer_norm(x, (8,), weight, weight).dtype
        assert [result.dtype for result in fused(x, weight, weight, x.float())] == [fp32, fp32]


def test_a_residual_over_two_axes():
    x, residual = Inputs("cpu").normal(2, 3, 4, 16, dtype=bf16)
    y, summed = functional.layer_norm(x, (4, 16), x[0], x[1], residual=residual)
    assert torch.equal(summed, x + residual)
    torch.testing.assert_close(y, torch.layer_norm(summed.float(), (4, 16), x[0].float(), x[1].float()).bfloat16())


@pytest.mark.parametrize("name", quick_first(WITH_RESIDUAL))
def test_traces_as_one_graph_for_any_length(name):
    case, make = stacked(WITH_RESIDUAL[name]), Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(case.function, backend="aot_eager", fullgraph=True, dynamic=True)
    x, *parameters, residual = case.arguments(make)
    for rows in (5, 7):
        leaves = [one.clone().requires_grad_() for one in (x[:rows], *parameters, residual[:rows])]
        outputs = compiled(*leaves), case.function(*leaves)
        assert all(map(torch.equal, *([y, *torch.autograd.grad(y, leaves, outputs[1])] for y in outputs)))


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
def test_float64_falls_back_with_true_gradients(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    x, weight, bias, residual = (
        one.double().requires_grad_() for one in sample((2, 5), fp32, residual=fp32).arguments(Inputs("cpu"))
    )
    assert torch.autograd.gradcheck(fused, (x, weight, bias, residual))
    assert torch.autograd.gradcheck(lambda x, weight: rms_norm.general(x, weight, None, 0.1, x.dtype, 1.0), (x, weight))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [sample((5, 4096), fp32, residual=fp32), sample((3, 20000), bf16, residual=bf16), sample((3, 4097), bf16)],
    ids=lambda case: case.label,
)
def test_cuda_schedules_of_wide_rows(case):
    case = stacked(case) if len(case.gradients) == 4 else case
    assert_no_spills(run_two_schedules(case, emulated("sm_90")), "sm_90")


@pytest.mark.slow
def test_every_cpu_schedule():
    run_every_schedule(stacked(sample((9, 2100), bf16, residual=bf16)))
