"""`FusedAttention` under FP8."""

import math

import pytest
import torch
from torch.nn import functional

from fp8_layers import (
    E4M3,
    E5M2,
    amax_of,
    assert_identical,
    assert_near,
    batch,
    fitted,
    fresh_state,  # noqa: F401
    scale_for,
    scales,
)
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.kernels import FusedSDPA


def heads(number, count=4):
    return [
        (batch(seed, 2, n, 19, 32) * 3.0**-seed).detach().requires_grad_()
        for seed, n in enumerate((4, count, count), number)
    ]


@pytest.mark.slow
def test_attention_is_ordinary_with_fp8_off_and_drops_out_only_in_training():
    attention, (q, k, v) = te.FusedAttention(0.3, 0.5, False), heads(0)
    assert_identical(attention.eval()(q, k, v, None, True, "None"), FusedSDPA.apply(q, k, v, None, 0.0, True, 0.3))
    assert not torch.equal(
        attention.train()(q, k, v, None, True, "None"), attention.eval()(q, k, v, None, True, "None")
    )
    assert attention.run_cnt == 0


def test_attention_runs_on_operands_cast_with_their_own_scales():
    attention, last = te.FusedAttention(None, 0.0, True), None
    for number in range(2):
        inputs, grad = heads(3 * number, count=2), batch(number, 2, 4, 19, 32).detach() / 100
        with te.fp8_autocast():
            out = attention(*inputs, None, True, "fast")
        actual = [out, *torch.autograd.grad(out, inputs, grad)]
        assert out.dtype is torch.float32
        assert scales(attention) == ([scale_for(amax, 240) for amax in last] if last else [1] * 4)
        copies = [fitted(x, scale, E4M3).requires_grad_() for x, scale in zip(inputs, scales(attention), strict=False)]
        exact = functional.scaled_dot_product_attention(*copies, is_causal=True, enable_gqa=True)
        gradients = torch.autograd.grad(exact, copies, fitted(grad, scales(attention, "bwd")[0], E5M2))
        assert_near(actual, [exact.detach(), *gradients], 2 * torch.finfo(torch.bfloat16).eps)
        last = attention.fp8_meta["scaling_fwd"].amax_history[0].tolist()
        assert last == pytest.approx([*map(amax_of, inputs), 1.0])
        amax_do, amax_ds = attention.fp8_meta["scaling_bwd"].amax_history[0].tolist()
        assert amax_do == amax_of(grad)
        assert amax_ds > 0


def test_an_infinite_gradient_shows_through_attention():
    with te.fp8_autocast():
        out = te.FusedAttention()(*(inputs := heads(0, count=2)), None, True)
    (grad := torch.ones_like(out))[1, 2, 3, 4] = math.inf
    assert not any(result.isfinite().all() for result in torch.autograd.grad(out, inputs, grad))


def test_attention_does_not_count_a_pass_that_raises():
    attention, (q, k, v) = te.FusedAttention(), heads(0)
    with te.fp8_autocast(), pytest.raises(ValueError, match="attn_mask must broadcast"):
        attention(q, k, v, torch.ones(3, 3))
    assert attention.run_cnt == 0


@pytest.mark.slow
def test_a_learned_mask_gets_its_gradient():
    attention, (q, k, v), mask = te.FusedAttention(), heads(0), batch(0, 19, 19)
    (exact,) = torch.autograd.grad(FusedSDPA.apply(q, k, v, mask), mask, q)
    for _ in range(2):
        with te.fp8_autocast():
            (found,) = torch.autograd.grad(attention(q, k, v, mask), mask, q)
    assert (found - exact).norm() < 0.15 * exact.norm()
