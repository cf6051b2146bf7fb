"""Linear layers and cross entropy, apart and together."""

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import property_test, quick_first
from hpex_hidet import compiler
from rewriting import normal, replaced_in, rewritten

WIDTH, CLASSES = 8, 11
LAYERS = [
    F.linear,
    lambda x, w, b: x @ w.T + b,
    lambda x, w, b: b + torch.matmul(x, w.t().contiguous()),
    lambda x, w, b: torch.einsum("...i,oi->...o", x, w) + b,
    lambda x, w, b: torch.einsum("io, bti -> bto", w.T, x),
]


def flat(logits):
    return logits.reshape(-1, logits.size(-1))


LOSSES = [
    lambda z, t: F.cross_entropy(flat(z), t.view(-1)),
    lambda z, t: F.cross_entropy(flat(z.float()), t.view(-1), ignore_index=3, reduction="sum", label_smoothing=0.1),
    lambda z, t: F.cross_entropy(z.transpose(1, 2), t, torch.arange(CLASSES).to(z.dtype), reduction="none"),
    lambda z, t: F.cross_entropy(flat(z[:, :-1].contiguous()), t[:, 1:].reshape(-1)),
    lambda z, t: F.nll_loss(flat(F.log_softmax(z, dim=-1)), t.flatten()),
    lambda z, t: F.nll_loss(z.log_softmax(2).permute(0, 2, 1), t, reduction="none"),
    lambda z, t: -z.log_softmax(-1).gather(-1, t[..., None]).mean(),
    lambda z, t: -torch.gather(torch.log_softmax(z, -1), 2, t.unsqueeze(2)).squeeze(2),
    lambda z, t: (z.logsumexp(-1) - z.gather(-1, t[..., None]).squeeze(-1)).sum(),
]


def operands(batch=2, tokens=5):
    return (
        normal(batch, tokens, WIDTH),
        normal(CLASSES, WIDTH),
        normal(CLASSES),
        torch.randint(CLASSES, (batch, tokens)),
    )


@pytest.mark.parametrize("layer", quick_first([*LAYERS, lambda x, w, b: torch.addmm(b, flat(x), w.T)]))
def test_a_linear_layer_is_found(layer):
    assert replaced_in(layer, *operands()[:3]) == {"linear": 1}


def test_a_weight_on_the_right_gets_a_gradient_of_its_own_layout():
    x, weight = normal(5, WIDTH), normal(WIDTH, CLASSES)
    (gradient,) = torch.autograd.grad(rewritten(lambda x, weight: x @ weight)(x, weight).sum(), weight)
    assert gradient.is_contiguous()


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, b: x @ x.mT,
        lambda x, w, b: torch.addmm(b, flat(x), w.T, alpha=2),
        lambda x, w, b: torch.einsum("bti,oi->bto", x, w[:, :1]),
        lambda x, w, b: torch.einsum("bti,oj->bto", x, w),
    ],
)
def test_another_product_is_left_alone(product):
    assert replaced_in(product, *operands()[:3]) == {}


@property_test(
    layer=st.sampled_from(LAYERS),
    loss=st.sampled_from(LOSSES),
    batch=st.integers(1, 3),
    tokens=st.integers(2, 6),
    dynamic=st.booleans(),
)
def test_a_layer_and_its_loss_are_one_op(layer, loss, batch, tokens, dynamic):
    def head(x, w, b, target):
        return loss(layer(x, w, b), target)

    assert replaced_in(head, *operands(batch, tokens), dynamic=dynamic) == {"linear_cross_entropy": 1}


@pytest.mark.parametrize("loss", quick_first(LOSSES))
def test_logits_that_are_returned_are_made_whole(loss):
    def head(x, w, b, target):
        return (logits := F.linear(x, w, b)), loss(logits, target)

    assert replaced_in(head, *operands()) == {"linear": 1, "cross_entropy": 1}


@pytest.mark.slow
def test_a_target_of_probabilities():
    assert replaced_in(F.cross_entropy, normal(4, CLASSES), normal(4, CLASSES).softmax(-1)) == {"cross_entropy": 1}


def test_a_slice_of_the_classes_keeps_the_layer_apart():
    def head(x, w, b, target):
        return F.cross_entropy(flat(F.linear(x, w, b)[..., 1:]), target.view(-1) // 2)

    assert replaced_in(head, *operands()) == {"linear": 1, "cross_entropy": 1}


def test_a_loss_that_is_left_is_reported_beside_its_replaced_layer(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_TORCH_OPS", "cross_entropy")
    assert replaced_in(lambda x, w, b, target: LOSSES[0](F.linear(x, w, b), target), *operands()) == {"linear": 1}
    assert compiler.report().left == {"cross_entropy": 1}


def test_a_loss_that_gathers_ignores_no_label():
    compiled = rewritten(lambda z, t: -z.log_softmax(1).gather(1, t[:, None]).mean())
    with pytest.raises(Exception, match=r"target must be a class.* got -100"):
        compiled(normal(2, CLASSES), torch.tensor([1, -100]))


NEAR_MISSES = {
    "no logarithm": lambda z, t: F.nll_loss(z.softmax(1), t),
    "a softmax over the batch": lambda z, t: F.nll_loss(z.log_softmax(0), t),
    "the wrong sign": lambda z, t: z.log_softmax(1).gather(1, t[:, None]).mean(),
    "two labels a row": lambda z, t: -z.log_softmax(1).gather(1, torch.stack((t, t), 1)).mean(),
    "a difference that broadcasts": lambda z, t: (z.logsumexp(1) - z.gather(1, t[:, None])).sum(),
    "logarithms that are used again": lambda z, t: (F.nll_loss(logs := z.log_softmax(1), t), logs),
    "classes that lie apart": lambda z, t: F.cross_entropy(z[None], t[None]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert replaced_in(NEAR_MISSES[name], normal(CLASSES, CLASSES), torch.randint(CLASSES, (CLASSES,))) == {}
