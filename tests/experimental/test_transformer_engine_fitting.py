"""A layer is accurate whatever its scales were, and whatever other threads are doing."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from fp8_layers import assert_identical, batch, fresh_state, layer  # noqa: F401
from hpex_hidet import hpu
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.fp8 import FP8GlobalStateManager as Manager
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling

E4M3_ERROR, E5M2_ERROR = 0.05, 0.1  # each operand's rounding errs by about 2.7% and 5.3%


def error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_accurate(linear, size=1.0, grad_size=1.0, **region):
    device = linear.weight.device
    x, grad = batch(0, device=device) * size, batch(0, 7, 20, device=device).detach() * grad_size
    with te.fp8_autocast(**region):
        y = linear(x)
    exact, leaves = functional.linear(x, linear.weight), [x, linear.weight][: 1 + linear.weight.requires_grad]
    assert error(y, exact) < E4M3_ERROR
    for pair in zip(torch.autograd.grad(y, leaves, grad), torch.autograd.grad(exact, leaves, grad), strict=True):
        assert error(*pair) < E5M2_ERROR


def test_one_layer_takes_calls_of_any_sizes_in_turn(make):
    linear = layer(bias=False, device=make.device)
    for size, grad_size in [(1, 65536), (0.01, 1e-7), (1, 1), (1e-12, 1e12), (1e6, 1e-9)]:
        assert_accurate(linear, size, grad_size)


@pytest.mark.parametrize(("size", "grad_size"), [(1e-5, 1e-7), (1e4, 65536)])
def test_a_frozen_layer_that_has_only_evaluated(make, size, grad_size):
    linear = layer(bias=False, device=make.device).eval().requires_grad_(False)
    for _ in range(2):
        assert_accurate(linear, size, grad_size)


@pytest.mark.parametrize("minimize_memory", [False, True])
@pytest.mark.parametrize(
    "region",
    [
        {"force_measurement": False},
        {"fp8_recipe": DelayedScaling(interval=100)},
        {"fp8_recipe": DelayedScaling(amax_history_len=16, amax_compute_algo="max")},
    ],
)
def test_stale_scales_and_new_weights(region, minimize_memory):
    linear = layer(bias=False, minimize_memory=minimize_memory)
    for size in (1, 1e6, 1e-6):
        linear.load_state_dict({"weight": torch.randn(20, 24) * size}, strict=False)
        assert_accurate(linear, size, size, **region)


def test_the_first_step_under_a_loss_scaler():
    linear, x, scaler = layer(bias=False), batch(0), torch.amp.GradScaler("cpu")
    with te.fp8_autocast():
        scaler.scale(((y := linear(x)) * (grad := 10 * torch.randn_like(y))).sum()).backward()
    assert error(linear.weight.grad / 65536, grad.T @ x) < E5M2_ERROR


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_input_that_is_not_finite_spoils_only_its_own_row(make, value):
    linear, x = layer(bias=False, device=make.device), batch(9, device=make.device)
    x.data[0, 3] = value
    with te.fp8_autocast():
        y = linear(x)
    assert y[0].isnan().all()
    assert error(y[1:], functional.linear(x[1:], linear.weight)) < E4M3_ERROR


def test_attention_takes_any_sizes_from_its_first_call():
    attention, generator = te.FusedAttention().eval(), torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(2, heads, 19, 32, generator=generator) for heads in (4, 2, 2, 4))
    inputs = [(x * size).requires_grad_() for x, size in ((q, 1e4), (k, 1e-4), (v, 1e-6))]
    with te.fp8_autocast():
        out = attention(*inputs, None, True)
    exact = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    ours, stock = ([y, *torch.autograd.grad(y, inputs, grad * 1e-7)] for y in (out, exact))
    assert max(map(error, ours, stock)) < E5M2_ERROR


def test_a_replay_fits_its_scales():
    graphed = hpu.wrap_in_hpu_graph(linear := layer(bias=False).eval())
    for size in (1, 1, 1e-6, 1e6):
        with torch.no_grad(), te.fp8_autocast():
            assert error(graphed(x := batch(0) * size), functional.linear(x, linear.weight)) < E4M3_ERROR
    assert graphed.forward.counts["replayed"] == 2


def test_each_thread_has_its_own_regions():
    def seen():
        is_checkpointing = te.distributed.is_fp8_activation_recompute_enabled()
        return Manager.is_fp8_enabled(), Manager.get_fp8_recipe().margin, is_checkpointing

    theirs = te.fp8_autocast(fp8_recipe=DelayedScaling(margin=2))
    with ThreadPoolExecutor(1) as other:
        with te.fp8_autocast(fp8_recipe=DelayedScaling(margin=1)), te.distributed.activation_checkpointing():
            assert other.submit(seen).result() == (False, 0, False)
            other.submit(theirs.__enter__).result()
            assert seen() == (True, 1, True)
        assert (seen(), other.submit(seen).result()) == ((False, 0, False), (True, 2, False))
        other.submit(theirs.__exit__, None, None, None).result()
        assert seen() == other.submit(seen).result() == (False, 0, False)


def test_regions_may_end_in_any_order():
    first, second = te.fp8_autocast(), te.fp8_autocast()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert Manager.is_fp8_enabled()
    second.__exit__(None, None, None)
    assert not Manager.is_fp8_enabled()


def test_a_graph_follows_the_region_of_the_thread_that_calls_it():
    graphed, x = torch.no_grad()(hpu.wrap_in_hpu_graph(linear := layer().eval()).forward), batch(0).detach()
    with te.fp8_autocast(), ThreadPoolExecutor(1) as other:
        for _ in range(3):
            graphed(x)
        assert_identical(other.submit(graphed, x).result(), functional.linear(x, linear.weight, linear.bias))


def test_data_parallel_is_refused():
    with te.fp8_autocast(), pytest.raises(RuntimeError, match="use DistributedDataParallel"):
        layer()._replicate_for_data_parallel()
