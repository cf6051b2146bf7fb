"""RMSNorm and LayerNorm in their many spellings, and what only looks like them."""

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import property_test, quick_first
from hpex_hidet import compiler
from rewriting import normal, replaced_in

WIDTH, EPS = 32, 0.3  # large enough to tell where it is added

SQUARES = [lambda x: x * x, lambda x: x**2, lambda x: x.pow(2.0), torch.square]
MEANS = [
    lambda x: x.mean(-1, keepdim=True),
    lambda x: torch.mean(x, dim=[x.dim() - 1], keepdim=True),
    lambda x: x.sum(-1, True) / x.shape[-1],
    lambda x: (1 / WIDTH) * x.sum(axis=-1, keepdims=True),
]
SHIFTS = [lambda m: m + EPS, lambda m: EPS + m, lambda m: m.add_(EPS)]
SCALINGS = [
    lambda x, m, w: x * torch.rsqrt(m) * w,
    lambda x, m, w: w * (x / m.sqrt()),
    lambda x, m, w: (w * x) / m**0.5,
    lambda x, m, w: m.pow(-0.5) * w * x,
    lambda x, m, w: x * (1 / torch.sqrt(m)) * w,
    lambda x, m, w: torch.mul(x, w.mul(m.sqrt().reciprocal())),
]
VARIANCES = [
    lambda x, mean, square: mean(square(x - mean(x))),
    lambda x, mean, square: x.var(-1, keepdim=True, unbiased=False),
    lambda x, mean, square: torch.var(x, dim=-1, correction=0, keepdim=True),
    lambda x, mean, square: torch.var_mean(x, -1, correction=0, keepdim=True)[0],
    lambda x, mean, square: mean(square(x)) - square(mean(x)),
]
SPELLINGS = dict(
    square=st.sampled_from(SQUARES),
    mean=st.sampled_from(MEANS),
    shift=st.sampled_from(SHIFTS),
    scaling=st.sampled_from(SCALINGS),
    rows=st.lists(st.integers(1, 4), max_size=3),
    dynamic=st.booleans(),
)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


@property_test(**SPELLINGS)
def test_every_spelling_of_rms_norm_is_one_op(square, mean, shift, scaling, rows, dynamic):
    def norm(x, w):
        return scaling(x, shift(mean(square(x))), w)

    assert replaced_in(norm, normal(*rows, WIDTH), normal(WIDTH), dynamic=dynamic) == {"rms_norm": 1}


@property_test(**SPELLINGS, variance=st.sampled_from(VARIANCES))
def test_every_spelling_of_layer_norm_is_one_op(square, mean, shift, scaling, rows, dynamic, variance):
    def norm(x, w, b):
        return b + scaling(x - mean(x), shift(variance(x, mean, square)), w)

    arguments = normal(*rows, WIDTH), normal(WIDTH), normal(WIDTH)
    assert replaced_in(norm, *arguments, dynamic=dynamic) == {"layer_norm": 1}


def llama(x, w):
    return w * rms(x.to(torch.float32)).to(x.dtype)


FORMS = {
    "torch's LayerNorm": ("layer_norm", lambda x, w: F.layer_norm(x, (WIDTH,), w, w * 2, EPS)),
    "Llama's": ("rms_norm", llama),
    "an input that is a product": ("rms_norm", lambda x, w: rms(x * w * 3) * w),
    "transposed rows": ("rms_norm", lambda x, w: (rms(x.transpose(0, 1)) * w).transpose(0, 1).view(-1)),
    "Gemma's": ("rms_norm", lambda x, w: (rms(x.float()) * (1 + w.float())).type_as(x)),
    "torch's RMSNorm": ("rms_norm", lambda x, w: F.rms_norm(x, [WIDTH], eps=EPS) * w),
    "two axes": ("layer_norm", lambda x, w: F.layer_norm(x, x.shape[1:])),
    "no weight": ("rms_norm", lambda x, w: rms(x)),
    "a weight for each token": ("rms_norm", lambda x, w: rms(x) * x.sin()),
    "a weight that widens": ("rms_norm", lambda x, w: rms(x) * w.view(1, 1, 1, -1)),
}


@pytest.mark.parametrize("dtype", quick_first([torch.float32, torch.bfloat16]))
@pytest.mark.parametrize("name", quick_first(FORMS, 4))
def test_a_form_is_found(name, dtype):
    kind, norm = FORMS[name]
    assert replaced_in(norm, normal(2, 3, WIDTH, dtype=dtype), normal(WIDTH, dtype=dtype)) == {kind: 1}


NEAR_MISSES = {
    "eps outside the root": lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + EPS),
    "another axis": lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + EPS),
    "no keepdim": lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + EPS),
    "a sum": lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + EPS),
    "one less than the width": lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / (WIDTH - 1) + EPS),
    "a fourth power": lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + EPS),
    "another numerator": lambda x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS),
    "the root of a square": lambda x: (x * x).sqrt() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS),
    "a detached scale": lambda x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + EPS),
    "an unbiased variance": lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + EPS).sqrt(),
    "no centring": lambda x: x / (x.var(-1, keepdim=True, unbiased=False) + EPS).sqrt(),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert replaced_in(NEAR_MISSES[name], normal(WIDTH, WIDTH)) == {}


def test_a_norm_whose_scale_is_used_again_is_left_and_reported():
    def norm(x):
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)
        return x * scale, scale

    assert replaced_in(norm, normal(3, WIDTH)) == {}
    assert compiler.report().left == {"rms_norm": 1}
    assert "something else uses a value inside it" in str(compiler.report())


def test_a_weight_stays_outside_if_the_bare_norm_is_used_too():
    def norm(x, w):
        return (y := rms(x)) * w, y

    assert replaced_in(norm, normal(3, WIDTH), normal(WIDTH)) == {"rms_norm": 1}
    assert not compiler.report().left


def test_a_residual_joins_the_norm_and_goes_on():
    def block(x, y, w):
        return rms(total := x + y) * w + total

    assert replaced_in(block, normal(3, WIDTH), normal(3, WIDTH), normal(WIDTH)) == {"rms_norm": 1, "residual": 1}


@pytest.mark.parametrize("block", [lambda x, y: rms(x + y[0]), lambda x, y: (total := x + y).sin() + rms(total)])
def test_a_sum_that_broadcasts_or_is_needed_sooner_stays_apart(block):
    assert replaced_in(block, normal(3, WIDTH), normal(3, WIDTH)) == {"rms_norm": 1}
