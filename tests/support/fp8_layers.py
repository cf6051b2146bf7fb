"""What the Transformer Engine's tests share."""

import math

import pytest
import torch

from hpex_hidet._ops.fp8_cast.reference import to_fp8
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.fp8 import FP8GlobalStateManager

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FIELDS = "scale", "scale_inv", "amax_history", "amax_history_index"


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    """Gradients round to nearest, so that a reference can match them."""
    monkeypatch.setenv("PT_TE_FORCE_SR_BWD", "0")
    FP8GlobalStateManager.reset_global_state()
    yield
    FP8GlobalStateManager.reset_global_state()


def layer(inputs=24, outputs=20, seed=0, device="cpu", **options):
    torch.manual_seed(seed)
    linear = te.Linear(inputs, outputs, device=device, **options)
    if getattr(linear.bias, "requires_grad", False):
        torch.nn.init.normal_(linear.bias)
    return linear


def batch(number, *shape, device="cpu"):
    """Each is three times as large as the one before, so that each needs other scales."""
    values = torch.randn(shape or (7, 24), generator=torch.Generator().manual_seed(number)) * 3.0**number
    return values.to(device).requires_grad_()


def scale_for(amax, limit, margin=0):
    return 2.0 ** (math.floor(math.log2(limit / float(amax))) - margin)


def amax_of(tensor):
    return tensor.detach().abs().max().item()


def rounded(tensor, scale, dtype):
    return to_fp8(tensor.detach().float() * scale, dtype).double() / scale


def fitted(tensor, scale, dtype, margin=0):
    """Rounded with the layer's scale if that is measured and fits, and otherwise with the tensor's own."""
    limit, most, slack = (240, 476, 8) if dtype is E4M3 else (57344, 64512, 1024)
    best = scale_for(amax_of(tensor), limit, margin)
    return rounded(tensor, scale if scale != 1 and best / slack <= scale <= most / amax_of(tensor) else best, dtype)


def step(module, x, recipe=None, **options):
    """The output and every gradient. The output is its own gradient."""
    module.zero_grad()
    with te.fp8_autocast(fp8_recipe=recipe):
        y = module(x, **options)
    y.backward(y.detach())
    return [y.detach(), x.grad, *(parameter.grad.clone() for parameter in module.parameters())]


def scales(module, entry="fwd"):
    return module.fp8_meta[f"scaling_{entry}"].scale.tolist()


def scaling_state(model):
    return {
        (name, key, field): getattr(entry, field).tolist()
        for name, module in model.named_modules()
        if hasattr(module, "fp8_meta")
        for key, entry in module.fp8_meta.items()
        if key != "recipe"
        for field in FIELDS
    } | {name: module.run_cnt for name, module in model.named_modules() if hasattr(module, "run_cnt")}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-5):
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance * amax_of(exact))
