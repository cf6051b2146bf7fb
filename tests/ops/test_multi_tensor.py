"""The kernel under the optimizers: its schedules, its instruction sets, and fp8 moments."""

import dataclasses
import math
import re

import pytest
import torch

from _hpex_kernels.kernel import Target
from _hpex_kernels.multi_tensor.rules import RULES
from helpers import assert_accurate, recorded
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.multi_tensor.cases import samples
from hpex_hidet._runtime import compiler, events, nvrtc, plans
from hpex_hidet.optimizers import FusedAdamW, FusedLamb
from modelled_cpus import Modelled
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules
from training import FP8

fp32, bf16, fp16 = DTYPES
QUICK = [samples.sample("FusedLamb", bf16), samples.fp8_sample(fp32)]
THOROUGH = [
    *(samples.sample(name, dtype) for name in samples.NAMES for dtype in DTYPES),
    *(samples.fp8_sample(dtype) for dtype in (bf16, fp16)),
    *(samples.phases_sample(dtype) for dtype in (bf16, fp16)),
    samples.sample("FusedLamb", fp32, [(n % 7,) for n in range(700)]),
]


def quick_and_thorough():
    slow = [pytest.param(s, id=s.label, marks=pytest.mark.slow) for s in THOROUGH]
    return [*(pytest.param(s, id=f"quick {s.label}") for s in QUICK), *slow]


def emulated_builds(sample):
    with plans.override(host=plans.emulator("sm_90")), recorded(events.Launched) as launches:
        sample.function(*sample.arguments(Inputs("cpu")))
    return {launch.build for launch in launches}


@pytest.mark.parametrize("sample", quick_and_thorough())
def test_cuda_schedules_are_right_and_fit_their_registers(sample):
    assert_no_spills(run_two_schedules(sample, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
def test_every_schedule():
    run_every_schedule(QUICK[0])
    assert_no_spills(run_every_schedule(QUICK[0], emulated("sm_90")), "sm_90")


@pytest.mark.slow
def test_the_samples_reach_every_rule_and_each_compiles_for_gpus():
    cases = [*(samples.sample(name, fp32) for name in samples.NAMES), samples.fp8_sample(fp32)]
    cases += [*(samples.sample(name, bf16) for name in samples.NAMES), samples.fp8_sample(bf16)]
    cases.append(samples.phases_sample(fp32))
    builds = {build.problem.rule: build for sample in cases for build in emulated_builds(sample)}
    assert builds.keys() == RULES.keys()
    assert_no_spills(builds.values(), "sm_80", "sm_90")


def test_aligned_tensors_move_16_bytes_at_a_time_through_global_addresses():
    (build,), target = emulated_builds(samples.sample("FusedSGD", bf16)), Target("cuda", "sm_90")
    source = compiler.compiled(dataclasses.replace(build, target=target)).source
    ptx = nvrtc.compile_source(source, compiler.flags(target), "PTX")[0].decode()
    assert (ptx.count("ld.global.v4"), ptx.count("st.global.v4")) == (3, 2)
    assert set(re.findall(r"\b(?:ld|st)\.(\w+)", ptx)) == {"global", "param"}


@pytest.mark.parametrize("sample", QUICK, ids=lambda sample: sample.label)
def test_cpu_schedules_are_right(sample):
    run_two_schedules(sample)


@pytest.mark.parametrize(
    ("arch", "sample"),
    [("avx512", QUICK[0]), ("avx512_bf16", samples.fp8_sample(bf16))],
    ids=lambda value: getattr(value, "label", value),
)
@pytest.mark.slow
def test_avx512_programs_are_right(arch, sample):
    with plans.override(host=Modelled(arch)):
        assert_accurate(sample, Inputs("cpu"))


def test_bfloat16_is_rounded_as_torch_rounds_it(make):
    """Every finite bfloat16 and both infinities, plus a half or a quarter of its last place, or nothing."""
    param = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(bf16).to(make.device)
    param = param[param.isnan() | (param.abs() > 1e-30)].repeat(3)
    places = param.float().abs().log2().floor().nan_to_num(0, 0).exp2() / 128
    param.grad = (places * torch.tensor([0.5, -0.25, 0.0], device=make.device).repeat_interleave(len(param) // 3)).to(
        bf16
    )
    expected = (param.float() + param.grad.float()).to(bf16)
    samples.OPTIMIZERS["FusedResourceApplyMomentum"][0]([param]).step()
    torch.testing.assert_close(param, expected, rtol=0, atol=0, equal_nan=True)


def first_moment_after(grads, dtype, beta1=0.0):
    """The stored moment and its scale. With the default beta, the moment is the last gradient."""
    param = torch.zeros_like(grads[0])
    optimizer = FusedAdamW([param], betas=(beta1, 0.5), moments_dtype=dtype)
    for param.grad in grads:
        optimizer.step()
    return optimizer.state[param]["exp_avg"].float(), optimizer.state[param]["exp_avg_scale"].item()


def every_value(dtype, make):
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(make.device)


@pytest.mark.parametrize(("dtype", "ceiling"), [(FP8[0], 240), (FP8[1], 57344)], ids=str)
def test_every_fp8_value_is_stored_exactly_under_a_power_of_two(dtype, ceiling, make):
    values = every_value(dtype, make)
    values = values[values.abs() <= ceiling]
    stored, scale = first_moment_after([values * 2.0**-20], dtype)
    assert scale == 2.0**20
    assert torch.equal(stored, values)
    assert first_moment_after([values * 1.01], dtype)[1] == 0.5


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_value_is_read_exactly(dtype, make):
    values = every_value(dtype, make)
    param = torch.zeros_like(values)
    param.grad = torch.zeros_like(values)
    optimizer = FusedAdamW([param], 1.0, (0.5, 0.0), eps=1.0, bias_correction=False, moments_dtype=dtype)
    optimizer.step()
    optimizer.state[param]["exp_avg"] = values.to(dtype)
    optimizer.step()
    torch.testing.assert_close(param.nan_to_num(0, 1e9, -1e9), (-values / 2).nan_to_num(0, 1e9, -1e9), rtol=0, atol=0)
    assert torch.equal(param.isnan(), values.isnan())


@pytest.mark.parametrize(
    ("dtype", "peak", "low", "gap"),
    [
        (FP8[0], 240, 1.0, 2**-3),
        (FP8[0], 240, 0.0, 2**-9),
        (FP8[1], 57344, -2.0, -0.5),
        (FP8[1], 57344, 2**-16, 2**-16),
    ],
)
def test_stochastic_rounding_is_unbiased_and_differs_between_steps(dtype, peak, low, gap, make):
    count, share = 40_000, 0.3
    grad = torch.full((count + 1,), low + share * gap, device=make.device)
    grad[-1] = peak
    first, second = (first_moment_after([grad] * steps, dtype)[0][:-1] for steps in (1, 2))
    assert set(first.tolist()) == {low, low + gap}
    ups, margin = first != low, 4 * math.sqrt(share * (1 - share) / count)
    assert abs(ups.float().mean() - share) < margin
    for other in (second != low, ups.roll(1)):
        assert abs((ups & other).float().mean() - share**2) < margin


def test_fp8_moments_follow_a_slow_average_that_rounding_to_nearest_would_stall(make):
    stored, scale = first_moment_after([torch.ones(4096, device=make.device)] * 100, FP8[1], beta1=0.98)
    assert stored.mean().item() / scale == pytest.approx(1 - 0.98**100, rel=0.02)


def test_a_zero_moment_keeps_its_scale_and_a_float16_parameter_has_a_wide_one(make):
    grad = torch.full((9,), 2.0**-14, dtype=fp16, device=make.device)
    stored, scale = first_moment_after([grad, grad * 0], FP8)
    assert (scale, stored.any().item()) == (2.0**21, False)


def test_one_moment_may_be_fp8_and_the_other_not(make):
    param = make.normal(50)
    param.grad = make.normal(50)
    optimizer = FusedAdamW([param], betas=(0.0, 0.0), moments_dtype=(fp32, FP8[1]))
    optimizer.step()
    state = optimizer.state[param]
    assert torch.equal(state["exp_avg"], param.grad) and state["exp_avg_scale"] == 1
    torch.testing.assert_close(
        state["exp_avg_sq"].float() / state["exp_avg_sq_scale"], param.grad**2, rtol=0.25, atol=0
    )


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
def test_fp8_moments_work_where_there_are_no_kernels(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    monkeypatch.setattr(plans, "device_for", lambda place: "this is a test")
    assert_accurate(samples.fp8_sample(fp32), Inputs("cpu"))


def test_lamb_refuses_parameters_that_have_come_to_share_memory_before_it_changes_a_moment():
    first, second = params = [torch.ones(3, requires_grad=True) for _ in range(2)]
    first.grad, second.grad, optimizer = torch.ones(3), torch.ones(3), FusedLamb(params)
    optimizer.step()
    second.data, moment = first.data, optimizer.state[first]["exp_avg"].clone()
    with pytest.raises(ValueError, match="memory of its own"):
        optimizer.step()
    assert torch.equal(optimizer.state[first]["exp_avg"], moment)
