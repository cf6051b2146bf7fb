"""What lies in padding, or in another packed sequence, reaches no other row."""

import math
from functools import partial

import pytest
import torch

from helpers import recorded
from hpex_hidet import hpu
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._cases.case import Inputs
from hpex_hidet._runtime import events, plans
from hpex_hidet.functional import scaled_dot_product_attention as attention
from hpex_hidet.kernels import FusedSDPA, fp8_fused_sdpa
from schedules import assert_no_spills

fp32, bf16 = torch.float32, torch.bfloat16
TOKENS, CUT = 21, 9
slow = partial(pytest.param, marks=pytest.mark.slow)


def padded(side, causal=True, dropout_p=0.0):
    def attend(q, k, v, mask=None):
        length = torch.tensor([TOKENS - CUT if side == "left" else CUT], device=q.device)
        return FusedSDPA.apply(q, k, v, mask, dropout_p, causal, None, "None", None, length, side)

    return attend, slice(CUT) if side == "left" else slice(CUT, None), True


def packed(**options):
    def attend(q, k, v, mask=None):
        boundaries = torch.tensor([0, CUT, TOKENS], device=q.device)
        return attention(q, k, v, mask, enable_gqa=True, cu_seqlens=boundaries, **options)

    return attend, slice(CUT), False


def measured(q, k, v):
    length = torch.tensor([CUT], device=q.device)
    out, amax_s, amax_o = fp8_fused_sdpa(q, k, v, is_amax_o=True, valid_seq_len=length, seq_padding_type="right")
    assert amax_s.isfinite() and amax_o.isfinite()
    return out


def both_passes(attend, q, k, v, grad, *mask):
    torch.manual_seed(0)
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v, *mask)]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def check(make, layout, dtype=bf16, head=64, has_mask=False, junk=(math.nan, math.inf, -math.inf, math.nan)):
    """Spoils each of q, k, v and the incoming gradient, and then all. Later calls take the first one's shortcut."""
    attend, hidden, is_padding = layout
    tensors = [make.normal(1, heads, TOKENS, head, dtype=dtype) for heads in (2, 1, 1, 2)]
    mask = [make.normal(2, TOKENS, TOKENS, dtype=dtype)] * has_mask
    for tensor in tensors:
        tensor[:, :, hidden] = 0
    expected, others = both_passes(attend, *tensors, *mask), torch.ones(TOKENS, dtype=torch.bool)
    others[hidden] = is_padding
    for spoiled in [0], [1], [2], [3], range(4):
        given = [tensor.clone() for tensor in tensors]
        for number in spoiled:
            given[number][:, :, hidden, 3] = junk[number]
        results = both_passes(attend, *given, *mask)
        for found, exact in zip(results, expected, strict=True):
            bound = 4 * torch.finfo(dtype).eps * exact.abs().max().item()
            torch.testing.assert_close(found[..., others, :], exact[..., others, :], rtol=0, atol=bound)
        if not is_padding:  # a sequence's own NaN is not hidden from it
            assert not results[2][:, :, hidden].isfinite().all()
            assert [*spoiled] in ([1], [3]) or not results[0][:, :, hidden].isfinite().all()


@pytest.mark.parametrize(
    "layout",
    [padded("right"), packed(), slow(padded("left", causal=False)), slow(packed(is_causal=True))],
    ids=["right", "packed", "left", "packed causal"],
)
def test_hidden_tokens_may_hold_anything(layout, make):
    check(make, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [padded("left", dropout_p=0.3), packed(dropout_p=0.3)], ids=["left", "packed"])
def test_with_dropout_and_a_learned_mask(layout, make):
    check(make, layout, fp32, 19, has_mask=True)


@pytest.mark.slow
def test_mending_with_dropout_needs_no_stack():
    with plans.override(host=plans.emulator("sm_86")), recorded(events.Launched) as launches:
        check(Inputs("cpu"), packed(dropout_p=0.3), has_mask=True)
    assert_no_spills({launch.build for launch in launches}, "sm_86", "sm_120")


@pytest.mark.slow
def test_the_widest_heads_spill_nothing():
    with plans.override(host=plans.emulator("sm_80")), recorded(events.Launched) as launches:
        check(Inputs("cpu"), padded("right"), torch.float16, 512)
    assert_no_spills({launch.build for launch in launches}, "sm_80")


@pytest.mark.slow
def test_padding_may_hold_values_whose_products_overflow(make):
    check(make, padded("right"), junk=[3e38] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("layout", [padded("left"), packed()], ids=["left", "packed"])
def test_on_other_gpus(arch, layout):
    with plans.override(host=plans.emulator(arch)), recorded(events.Launched) as launches:
        check(Inputs("cpu"), layout)
    assert_no_spills({launch.build for launch in launches}, arch)


@pytest.mark.parametrize("layout", [padded("left"), packed()], ids=["left", "packed"])
@pytest.mark.parametrize("dtype", [slow(fp32), torch.float64])
@pytest.mark.filterwarnings("ignore")
def test_where_pytorch_stands_in(layout, dtype, start_process):
    start_process("there is no compiler")
    check(Inputs("cpu"), layout, dtype)
    check(Inputs("cpu"), layout, dtype, has_mask=True)


@pytest.mark.slow
def test_fp8_attention_and_its_amaxes(make):
    check(make, (measured, slice(CUT, None), True))
    q, k, v = (make.normal(1, 1, TOKENS, 64) for _ in "qkv")
    outputs = []
    for junk in 0, math.nan:
        q[:, :, CUT:] = k[:, :, CUT:] = v[:, :, CUT:] = junk
        outputs.append(measured(*(tensor.to(torch.float8_e4m3fn) for tensor in (q, k, v))))
    assert torch.equal(*outputs)


@pytest.mark.slow
def test_a_replay_meets_a_nan_that_its_capture_did_not(make):
    attend, hidden, _ = padded("right")
    q, k, v = (make.normal(1, heads, TOKENS, 64, dtype=bf16) for heads in (2, 1, 1))
    graphed = hpu.wrap_in_hpu_graph_func(attend)
    with torch.no_grad():
        expected = [graphed(q, k, v).clone() for _ in range(3)][-1]
        v[:, :, hidden] = math.nan
        torch.testing.assert_close(graphed(q, k, v), expected, rtol=0, atol=2**-6)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "deterministic"), [("sm_90a", False), ("sm_90", True)])
def test_across_many_tiles(arch, deterministic):
    tensors = [Inputs("cpu", seed).normal(2, heads, 300, 64, dtype=bf16) for seed, heads in enumerate((2, 1, 1, 2))]
    attend = partial(attention, enable_gqa=True, is_causal=True, cu_seqlens=torch.tensor([30, 150, 280]))
    others = torch.ones(300, dtype=torch.bool)
    others[30:150] = False
    expected = both_passes(attend, *tensors)
    for tensor in tensors:
        tensor[1, 0, 30:150] = math.nan
    with plans.override(host=plans.emulator(arch)), deterministic_mode(deterministic):
        results = both_passes(attend, *tensors)
    for found, exact in zip(results, expected, strict=True):
        torch.testing.assert_close(found[:, :, others], exact[:, :, others], rtol=2**-6, atol=2**-5)
        assert found[1, 0, 30:150].isnan().all() and found[0].isfinite().all()
