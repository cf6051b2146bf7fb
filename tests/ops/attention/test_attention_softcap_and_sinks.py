"""Soft-capped scores and sinks."""

import math
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

from _hpex_kernels.attention.hopper_schedule import HopperSweep
from helpers import assert_accurate, property_test, recorded
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.attention.cases.forward import Shape
from hpex_hidet._ops.attention.cases.training import SAMPLES, sample, with_sinks
from hpex_hidet._runtime import events
from hpex_hidet.functional import scaled_dot_product_attention as attention
from schedules import run_hopper_schedules
from stand_in_card import Card

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16


def results(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))


def windowed(q, k, v, sinks, **keywords):
    return attention(q, k, v, is_causal=True, enable_gqa=True, softcap=4.0, sinks=sinks, **keywords)


def operands(make, tokens=40):
    return *(make.normal(1, heads, tokens, 64, dtype=bf16) for heads in (4, 2, 2)), make.normal(4)


@property_test(
    kv_heads=st.sampled_from([1, 2, 8]),
    tokens=st.integers(6, 150),
    window=st.integers(3, 160),
    softcap=st.sampled_from([0.5, 4.0, 50.0, 1e6]),
)
def test_any_length_window_and_cap(kv_heads, tokens, window, softcap, make):
    case = sample(Shape(1, 8, kv_heads, tokens, tokens, 64), bf16, "", True, sliding_window=window, softcap=softcap)
    assert_accurate(with_sinks(case, 8), make)


@pytest.mark.filterwarnings("ignore:.*float64")
def test_the_reference_is_the_formula(monkeypatch):
    q, k, v = torch.randn(3, 2, 3, 5, 8, dtype=torch.float64)
    bias, sinks = torch.randn(5, 5, dtype=torch.float64), torch.randn(3, dtype=torch.float64)

    def formula(q, k, v, bias, sinks):
        weights = (2 * torch.tanh(q @ k.mT / math.sqrt(8) / 2) + bias).exp()
        return weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ v

    monkeypatch.delenv("HPEX_HIDET_STRICT")
    ours = results(lambda *tensors: attention(*tensors[:4], softcap=2, sinks=tensors[4]), q, k, v, bias, sinks)
    torch.testing.assert_close(ours, results(formula, q, k, v, bias, sinks))


COMBINATIONS = [
    sample(Shape(2, 2, 1, 70, 90, 32), fp32, causal=True, softcap=3.0),
    sample(Shape(1, 2, 1, 40, 70, 256), bf16, "lowest", softcap=50.0),
    with_sinks(sample(Shape(2, 8, 2, 70, 70, 64), bf16, causal=True), 8),
    with_sinks(sample(Shape(2, 8, 8, 35, 67, 19, 7), fp32, "bias", False, 0.5, mask_gradient=True, softcap=2.0), 8),
    with_sinks(sample(Shape(1, 8, 4, 90, 90, 80, 48), fp16, "scattered", cu_seqlens=[0, 1, 50, 90], softcap=5.0), 8),
    with_sinks(sample(Shape(1, 6, 2, 3, 1500, 32), fp32, "lowest", softcap=5.0), 6, trains=False),
    with_sinks(sample(Shape(1, 2, 1, 40, 4200, 64), bf16, softcap=5.0), 2, trains=False),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", COMBINATIONS, ids=lambda case: case.label)
def test_with_masks_dropout_packing_and_splits(case, make):
    assert_accurate(case, make)


@pytest.mark.slow
@pytest.mark.parametrize("softcap", [0.1, 1.0, 30.0, 1e4, 1e30])
def test_float32_is_precise_under_any_cap(softcap, make):
    assert_accurate(sample(Shape(2, 2, 1, 70, 90, 32), fp32, causal=True, softcap=softcap), make)


@pytest.mark.slow
def test_the_default_backward_pass_with_its_atomics(make, atomics):
    assert_accurate(
        with_sinks(sample(Shape(2, 8, 2, 150, 150, 64), bf16, causal=True, sliding_window=99, softcap=4), 8), make
    )


@pytest.mark.slow
def test_hoppers_backward_pass_takes_sinks(atomics):
    case = with_sinks(sample(Shape(2, 8, 2, 150, 150, 64), bf16, causal=True), 8)
    assert not run_hopper_schedules(case, lambda schedule: isinstance(schedule, HopperSweep), most=1)


def test_a_sink_of_minus_infinity_is_none_and_a_huge_one_takes_all(make):
    q, k, v, _ = operands(make)
    sinks = torch.tensor([-math.inf, 1e4] * 2, device=make.device)
    out, dq, _, _, dsinks = results(partial(windowed, sliding_window=9), q, k, v, sinks)
    exact = windowed(q, k, v, torch.full_like(sinks, -200), sliding_window=9)
    torch.testing.assert_close(out[:, ::2], exact[:, ::2])
    assert not out[:, 1::2].any() and not dq[:, 1::2].any() and not dsinks.any()


def test_a_nan_stays_in_its_own_sequence(make):
    q, k, v, sinks = operands(make)
    packed = partial(windowed, cu_seqlens=torch.tensor([0, 25, 40]))
    clean, v[:, 0, 30] = results(packed, q, k, v, sinks), math.nan
    *spoiled, dsinks = results(packed, q, k, v, sinks)
    for ours, expected in zip(spoiled, clean, strict=False):
        torch.testing.assert_close(ours[:, :, :25], expected[:, :, :25], atol=0.02, rtol=0.02)
    assert dsinks[:2].isnan().all()
    torch.testing.assert_close(dsinks[2:], clean[-1][2:])


def test_strided_sinks_and_other_ranks(make):
    q, k, v, sinks = operands(make)
    attend, strided = partial(windowed, sliding_window=9), sinks.repeat_interleave(2)[::2]
    expected = results(attend, q, k, v, sinks)
    for _ in range(3):  # the last takes a shortcut
        ours = results(attend, q[0], k[0], v[0], strided)
        torch.testing.assert_close([one.flatten() for one in ours], [one.flatten() for one in expected])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_tokens(queries, keys, make):
    q, k = make.normal(1, 2, queries, 64), make.normal(1, 2, keys, 64)
    out, *gradients = results(windowed, q, k, k, make.normal(2))
    assert out.shape == q.shape and not any(tensor.any() for tensor in (out, *gradients))


def test_a_new_cap_needs_no_new_program(make):
    q, k, v, sinks = operands(make, tokens=1)
    with recorded(events.Launched) as launches:
        outputs = [attention(q, k, v, enable_gqa=True, softcap=cap, sinks=sinks) for cap in (0.1, 0.1, 50.0)]
    assert len({launch.build for launch in launches}) == 1 and not torch.equal(*outputs[1:])


@pytest.mark.slow
def test_compiled_with_dynamic_shapes(make):
    attend = partial(windowed, sliding_window=9)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (40, 23):
        tensors = operands(make, tokens)
        torch.testing.assert_close(results(compiled, *tensors), results(attend, *tensors))


@pytest.mark.slow
def test_the_check_at_first_use_passes_both_passes_and_decoding(start_process, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    start_process(Card())
    with recorded(events.Checked) as checked:
        for case in SAMPLES:
            if case.label.endswith("with sinks"):
                assert_accurate(case, Inputs("cpu"))
    assert len(checked) == 3
