"""A user's own modules, and changes to a model that is already patched."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from families import TOKENS, assert_trains_alike, patched_copy, tiny
from hpex_hidet.integrations.transformers import patch, report, unpatch


def mlp_of(model):
    return model.model.layers[0].mlp


def with_module(module):
    stock = tiny("llama", "sdpa")
    mlp_of(stock).up_proj = nn.Sequential(nn.Linear(64, 64), module, nn.Linear(64, 32))
    return stock


def ops_of(model, kind):
    return {entry.op for entry in report(model) if entry.kind == kind.__name__ and not entry.why_left}


class Gain(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.weight, self.adds_one = nn.Parameter(torch.full((width,), 0.5)), False

    def forward(self, x):
        return (self.weight + self.adds_one) * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


SETTINGS = {
    "the form of a GELU": (nn.GELU, "approximate", "tanh", "gelu_tanh"),
    "an epsilon that was None": (lambda: nn.RMSNorm(64), "eps", 0.5, "rms_norm"),
    "a new bias": (lambda: nn.LayerNorm(64, bias=False), "bias", nn.Parameter(torch.ones(64)), "layer_norm"),
    "a flag": (Gain, "adds_one", True, "rms_norm"),
    "a slope": (lambda: nn.LeakyReLU(0.0), "negative_slope", 0.5, None),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_changes_after_patch_counts(name):
    make, attribute, value, op = SETTINGS[name]
    stock = with_module(module := make())
    model = patched_copy(stock)
    assert ops_of(model, type(module))
    for each in (model, stock):
        setattr(mlp_of(each).up_proj[1], attribute, copy.deepcopy(value))
    assert ops_of(model, type(module)) == {op} - {None}
    assert_trains_alike(model, stock)


def test_a_norm_may_have_one_gain_for_all_channels():
    stock = with_module(Gain(1))
    assert_trains_alike(patched_copy(stock), stock)


class Listing(nn.SiLU):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        self.sizes.append(x.norm().item())
        return super().forward(x)


class Noting(Gain):
    def forward(self, x):
        self.sizes = [x.norm().item()]
        return super().forward(x)


@pytest.mark.parametrize("kind", [Listing, Noting])
def test_a_module_that_keeps_statistics_sees_its_real_inputs_and_no_others(kind):
    stock = with_module(kind())
    model = patched_copy(stock)
    model(TOKENS), stock(TOKENS)
    assert mlp_of(model).up_proj[1].sizes == pytest.approx(mlp_of(stock).up_proj[1].sizes, rel=1e-4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def with_a_function(self, x):
    return Reversed.apply(self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))


def with_a_frozen_half(self, x):
    with torch.no_grad():
        up = self.up_proj(x)
    return self.down_proj(self.act_fn(self.gate_proj(x)) * up)


def with_an_optional_tensor(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * getattr(self, "gain", 1)


def with_a_branch_on_the_mode(self, x):
    y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    return y * 2 if torch.is_inference_mode_enabled() else y


def with_a_record(self, x):
    self.gain = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
    return self.down_proj(self.gain)


@pytest.mark.parametrize(
    "forward", [with_a_function, with_a_frozen_half, with_an_optional_tensor, with_a_branch_on_the_mode, with_a_record]
)
def test_an_mlp_that_does_more_than_arithmetic_goes_on_doing_it(forward):
    stock = tiny("llama", "sdpa")
    mlp_of(stock).__class__ = type("Mlp", (nn.Module,), {"forward": forward})
    mlp_of(stock).gain = torch.tensor(3.0)
    model = patched_copy(stock)
    assert_trains_alike(model, stock)
    with torch.inference_mode():
        found, expected = ((each(TOKENS).logits, mlp_of(each).gain) for each in (model, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_experts_with_a_forward_of_their_own_keep_it():
    stock = tiny("mixtral")

    class Halved(type(mlp_of(stock).experts)):
        def forward(self, *arguments):
            return super().forward(*arguments) / 2

    mlp_of(stock).experts.__class__ = Halved
    model = patched_copy(stock)
    assert [(entry.kind, entry.why_left) for entry in report(model) if entry.why_left] == [
        ("Halved", "it has a forward of its own")
    ]
    assert_trains_alike(model, stock)


CHANGES_TO_EXPERTS = {
    "a limit": ("gpt_oss", lambda experts: setattr(experts, "limit", 0.5)),
    "an activation": ("mixtral", lambda experts: setattr(experts, "act_fn", nn.Tanh())),
    "a hook": ("mixtral", lambda experts: experts.act_fn.register_forward_hook(lambda module, x, y: F.relu(y))),
}


@pytest.mark.parametrize("name", CHANGES_TO_EXPERTS)
def test_a_change_to_experts_after_patch_counts(name):
    family, change = CHANGES_TO_EXPERTS[name]
    model = patched_copy(stock := tiny(family))
    model(TOKENS)
    for each in (model, stock):
        change(mlp_of(each).experts)
    assert_trains_alike(model, stock)


def patch_and_unpatch(model):
    patch(model)(TOKENS, labels=TOKENS).loss.backward()
    unpatch(model)


def fail_to_patch(model):
    model.model.norm, norm = nn.GroupNorm(1, 40), model.model.norm
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="skipped GroupNorm"):
        patch(model)
    model.model.norm = norm


@pytest.mark.parametrize("visit", [patch_and_unpatch, report, fail_to_patch])
def test_nothing_of_ours_stays_on_a_model_that_is_not_patched(visit):
    model = tiny("mixtral")
    before = [(type(module), {*vars(module)}) for module in model.modules()]
    visit(model)
    assert [(type(module), {*vars(module)}) for module in model.modules()] == before
    assert b"hpex_hidet" not in pickle.dumps(model)


def test_a_forward_that_was_wrapped_after_patch_still_runs_after_unpatch():
    def wrap(module):
        inner = module.forward
        module.forward = lambda *arguments, **keywords: inner(*arguments, **keywords)

    model = patched_copy(stock := tiny("llama", "sdpa"))
    for module in model.modules():
        wrap(module)
    with pytest.warns(UserWarning, match="may go on calling"):
        unpatch(model)
    assert_trains_alike(model, stock)
