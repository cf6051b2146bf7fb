"""The Transformer Engine, as Gaudi programs use it."""

import habana_frameworks.torch.hpex.experimental.transformer_engine as te
import pytest
import torch
from habana_frameworks.torch import hpu
from torch.utils.checkpoint import checkpoint

from fp8_layers import batch, fresh_state, layer, step  # noqa: F401

Manager = te.fp8.FP8GlobalStateManager


def latest_amax(linear):
    return linear.fp8_meta["scaling_fwd"].amax_history[0, 0].item()


@pytest.mark.parametrize("mode_afterwards", [True, False, None])
def test_each_cached_copy_measures_as_when_it_was_recorded(mode_afterwards):
    linear, plain, copies = layer(device="hpu"), layer(device="hpu"), {}
    for measures in (True, False):
        te.fp8.set_measurement_mode(True, measures)
        copies[measures] = hpu.ModuleCacher()(linear, inplace=False)
    for number, measures in enumerate([True, False, True, False, False, True, True]):
        te.fp8.set_measurement_mode(True, measures)
        expected = step(plain, batch(number, device="hpu").detach().requires_grad_())
        if number > 1:
            te.fp8.set_measurement_mode(mode_afterwards is not None, mode_afterwards)
        mode, x = Manager.get_manual_measurement_mode(), batch(number, device="hpu").detach().requires_grad_()
        assert all(map(torch.equal, step(copies[measures], x), expected))
        assert (latest_amax(linear) == x.abs().max().item()) == measures
        assert Manager.get_manual_measurement_mode() is mode
    assert all(copy.forward.counts["replayed"] for copy in copies.values())


def test_a_recording_without_fp8_settles_nothing():
    cached, x = hpu.ModuleCacher()(layer(device="hpu")), batch(1, device="hpu")
    te.fp8.set_measurement_mode(True, False)
    cached(x)
    with te.fp8_autocast(force_measurement=True):
        cached(x)
    assert latest_amax(cached) == x.abs().max().item()


@pytest.mark.parametrize("arguments", [(None,), (None, None), (None, False), (False,)])
def test_none_is_the_automatic_mode(arguments):
    te.fp8.set_measurement_mode(True, False)
    te.fp8.set_measurement_mode(*arguments)
    assert layer().get_amax_measure_state() == {"manual": False, "fwd_enabled": True, "bwd_enabled": True}


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float8_e5m2], ids=str)
def test_linear_converts_its_input(dtype):
    x, results = (torch.arange(48, device="hpu").view(2, 24) % 7).to(dtype), []
    for input in (x, x.float()):
        linear = layer(device="hpu")
        with te.fp8_autocast():
            y = checkpoint(linear, input, use_reentrant=False)
        y.sum().backward()
        results.append((y.dtype, y.tolist(), linear.weight.grad.tolist()))
    assert results[0] == results[1]


@pytest.mark.slow
def test_attention_converts_its_inputs():
    x = torch.arange(256, device="hpu").view(1, 2, 8, 16) % 3
    with te.fp8_autocast():
        assert torch.equal(te.FusedAttention()(x, x, x), te.FusedAttention()(*[x.bfloat16()] * 3))
