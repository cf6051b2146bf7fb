"""Where no kernel serves, attention and RMSNorm run as torch's fused ops."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import strategies as st

from helpers import property_test
from hpex_hidet import functional
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.attention import stock
from hpex_hidet._runtime import plans
from hpex_hidet.kernels import FusedSDPA


@pytest.fixture
def in_torch(monkeypatch):
    def call(function, *arguments):
        with monkeypatch.context() as changed, plans.override():
            changed.setenv("HPEX_HIDET_TORCH_OPS", "all")
            return function(*arguments)

    return call


def both_passes(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, Inputs("cpu", seed=1).normal(*out.shape))


@property_test(
    queries=st.sampled_from([1, 19, 40]),
    kv_heads=st.sampled_from([1, 2, 4]),
    mask=st.sampled_from([None, "bool", "bias", "keys"]),
    causal=st.booleans(),
    window=st.sampled_from([None, 3]),
)
def test_torchs_attention_gives_what_the_definition_does(queries, kv_heads, mask, causal, window, in_torch):
    make = Inputs("cpu")
    q, (k, v), seen = (
        make.normal(2, 4, queries, 16),
        make.normal(2, 2, kv_heads, 40, 16),
        make.booleans(2, 1, queries, 40),
    )
    seen[0, 0, 0] = False
    mask = {"bool": seen, "bias": make.normal(queries, 40).where(seen, -torch.inf), "keys": seen[1, 0, 0]}.get(mask)

    def attend(q, k, v):
        wide = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        return functional.scaled_dot_product_attention(q, k, v, wide, 0.0, causal, None, True, sliding_window=window)

    with pytest.MonkeyPatch.context() as changed:
        changed.setattr(stock, "takes", lambda *arguments: False)
        expected = in_torch(both_passes, attend, q, k, v)
    torch.testing.assert_close(in_torch(both_passes, attend, q, k, v), expected)


def largest_allocation(function, *arguments):
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("attend", [functional.scaled_dot_product_attention, FusedSDPA.apply])
def test_the_scores_are_never_stored(attend, in_torch, monkeypatch):
    monkeypatch.setattr(stock, "_MOST_SCORES", 1 << 18)
    q, k, v = Inputs("cpu").normal(3, 1, 8, 1024, 16)
    assert in_torch(largest_allocation, both_passes, attend, q, k, v) < 8 * 1024 * 1024


@pytest.mark.parametrize("watcher", [nullcontext, torch.profiler.profile])
def test_with_a_gradient_attention_is_torchs_op_and_no_more(watcher, in_torch):
    q = Inputs("cpu").normal(1, 2, 8, 16).requires_grad_()
    with watcher():
        assert "ScaledDotProduct" in in_torch(functional.scaled_dot_product_attention, q, q, q).grad_fn.name()


def test_gaudis_statistics_are_the_kernels(in_torch, monkeypatch):
    monkeypatch.setattr(stock, "_MOST_SCORES", 1000)
    arguments = *Inputs("cpu").normal(3, 2, 2, 40, 16), None, None, None, True, 0.25, 0.0
    op = torch.ops.hpex_hidet.attention_with_statistics
    torch.testing.assert_close(in_torch(op, *arguments), op(*arguments))


def test_torchs_rms_norm_gives_the_kernels_results(in_torch):
    def norm(x, weight):
        return functional.rms_norm(x, (64,), weight)

    tensors = Inputs("cpu").normal(5, 64), Inputs("cpu", seed=2).normal(64)
    torch.testing.assert_close(in_torch(both_passes, norm, *tensors), both_passes(norm, *tensors))
