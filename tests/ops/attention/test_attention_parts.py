"""What `FusedSDPA` is made of on Gaudi: two operators, two halves, and the reshapes for grouped heads."""

import pytest
import torch
from torch.testing import assert_close

from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels import FusedSDPA, gqa_output_reshape
from hpex_hidet.kernels.FusedSDPA import (
    gqa_input_reshape_bwd,
    gqa_input_reshape_fwd,
    is_gqa,
    sdpa_bwd_wrapper,
    sdpa_fwd_wrapper,
)

_operators.install()

hpu = torch.ops.hpu
SCALE = 0.4
MODES = {"softmax_mode": "None", "valid_seq_len": None, "seq_padding_type": "left"}


def heads(make, count=2, kv_count=2):
    return make.normal(2, count, 21, 32), make.normal(2, kv_count, 37, 32), make.normal(2, kv_count, 37, 32)


def with_statistics(q, k, v, mask=None, p=0.0, requires_backward=True):
    return hpu.sdpa_recomp_fwd(q, k, v, mask, p, SCALE, False, requires_backward, **MODES)


def test_the_plain_operator_gives_probabilities_and_the_mask_that_it_used(make):
    q, k, v = (tensor.requires_grad_() for tensor in heads(make))
    out, probabilities, kept = hpu.sdpa_fwd(
        q=q, k=k, v=v, attention_mask=None, p=0.25, scale=SCALE, is_causal=False, **MODES
    )
    weights = (q @ k.mT * SCALE).softmax(-1)
    expected, grad = (weights * kept / 0.75) @ v, make.normal(*out.shape)
    assert kept.dtype is torch.int8 and 0.7 < kept.float().mean() < 0.8 and not probabilities.requires_grad
    assert_close((out, probabilities), (expected, weights))
    assert_close(torch.autograd.grad(out, (q, k, v), grad), torch.autograd.grad(expected, (q, k, v), grad))


@pytest.mark.parametrize("kind", ["no mask", "bias", "booleans"])
def test_the_statistics_are_natural_logits_on_every_target(kind, make):
    q, k, v = heads(make)
    mask = {"no mask": None, "bias": make.normal(21, 37), "booleans": make.booleans(21, 37)}[kind]
    logits = q @ k.mT * SCALE
    if mask is not None:
        logits = logits + mask if kind == "bias" else logits.masked_fill(~mask, -torch.inf)
    out, top, reciprocal, _ = with_statistics(q, k, v, mask)
    assert_close(out, logits.softmax(-1) @ v)
    assert_close(top, logits.amax(-1, keepdim=True))
    assert_close(reciprocal, 1 / (logits - top).exp().sum(-1, keepdim=True))


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
def test_the_reference_gives_the_same_statistics(monkeypatch, make):
    q, k, v = heads(make)
    expected = with_statistics(q, k, v)[:3]
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    assert_close(with_statistics(q.double(), k.double(), v.double())[:3], expected, check_dtype=False)


def test_grouped_heads_attend_in_chunks_that_the_statistics_join(make):
    q, k, v = heads(make, 4, 2)
    assert is_gqa(q, k) and not is_gqa(q, q) and not is_gqa(q, k[:, :1]) and not is_gqa(q[0], k[0])
    with pytest.raises(ValueError, match="key must broadcast"):
        with_statistics(q, k, v)
    mask, parts = make.normal(2, 4, 21, 37), []
    for keys in (slice(20), slice(20, None)):
        grouped = gqa_input_reshape_fwd(q, k[:, :, keys], v[:, :, keys], mask[..., keys])
        out, top, reciprocal = map(gqa_output_reshape, with_statistics(*grouped)[:3])
        parts.append((out, top - reciprocal.log()))
    outs, log_sums = map(torch.stack, zip(*parts, strict=True))
    assert_close((outs * log_sums.softmax(0)).sum(0), FusedSDPA.apply(q, k, v, mask, 0.0, False, SCALE))


def test_inference_gives_placeholders_and_lengths_hide_the_padding(make):
    q, lengths = make.normal(2, 2, 21, 32), torch.tensor([21, 5], device=make.device)
    out, *rest = hpu.sdpa_recomp_fwd(q, q, q, None, 0.0, SCALE, True, False, "fast", lengths, "right")
    assert [tensor.shape for tensor in rest] == [(1,)] * 3
    assert torch.equal(out, FusedSDPA.apply(q, q, q, None, 0.0, True, SCALE, "None", None, lengths, "right"))
    assert hpu.sdpa_fwd(q, q, q, None, 0.0, SCALE, False, **MODES)[2].shape == (1,)


def test_the_operators_compile_whole(make):
    def both(q, k, v):
        return *with_statistics(q, k, v)[:3], *hpu.sdpa_fwd(q, k, v, None, 0.0, SCALE, False, **MODES)[:2]

    tensors = [tensor.requires_grad_() for tensor in heads(make)]
    compiled, eager = torch.compile(both, backend="aot_eager", fullgraph=True)(*tensors), both(*tensors)
    assert_close(compiled, eager)
    assert_close(*(torch.autograd.grad((results[0] * results[3]).sum(), tensors) for results in (compiled, eager)))


def test_the_halves_serve_a_function_of_ones_own(make):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, scale):
            return sdpa_fwd_wrapper(ctx, q, k, v, scale=scale) * 2

        @staticmethod
        def backward(ctx, dout):
            return sdpa_bwd_wrapper(ctx, dout * 2)

    tensors = [tensor.requires_grad_() for tensor in heads(make, 4, 2)]
    outs = Doubled.apply(*tensors, SCALE), 2 * FusedSDPA.apply(*tensors, None, 0.0, False, SCALE)
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), tensors) for out in outs))


@pytest.mark.parametrize("mask_shape", [(37,), (21, 37), (4, 1, 37), (2, 1, 1, 37), (2, 4, 21, 37)])
def test_the_reshapes_are_views_that_keep_each_head_with_its_keys(mask_shape):
    q, k, v, mask = (
        torch.randn(2, 4, 21, 8),
        torch.randn(2, 2, 37, 8),
        torch.randn(2, 2, 37, 5),
        torch.randn(mask_shape),
    )
    q5, k5, v5, mask5 = views = gqa_input_reshape_fwd(q, k, v, mask)
    assert [view.data_ptr() for view in views] == [tensor.data_ptr() for tensor in (q, k, v, mask)]
    out = (q5 @ k5.mT + mask5) @ v5
    assert_close(gqa_output_reshape(out), (q @ k.repeat_interleave(2, 1).mT + mask) @ v.repeat_interleave(2, 1))
    assert torch.equal(gqa_input_reshape_bwd(q5, v5, gqa_output_reshape(out)), out)


def test_the_reshapes_name_what_is_wrong():
    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 3, 3, 8)
    with pytest.raises(RuntimeError, match="q must have a multiple of k's 3 heads, got 4"):
        gqa_input_reshape_fwd(q, k, k, None)
    with pytest.raises(ValueError, match=r"attention_mask must broadcast to \[1, 4, 3, 3\], got \[2, 3, 3\]"):
        gqa_input_reshape_fwd(q, q, q, torch.zeros(2, 3, 3))
    with pytest.raises(ValueError, match=r"tensor must have 5 axes, got shape \[1, 4, 3, 8\]"):
        gqa_output_reshape(q)
