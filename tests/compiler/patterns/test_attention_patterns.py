"""Attention, as torch's op and written out."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from helpers import property_test, quick_first
from hpex_hidet import compiler
from hpex_hidet._ops.attention import call
from hpex_hidet._ops.attention.operands import Forward
from rewriting import assert_agrees, normal, replaced_in, rewritten

HEAD, INF = 16, math.inf
WRITTEN_OUT = {"written-out attention": 1}

SCORES = [
    lambda q, k: q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)),
    lambda q, k: torch.matmul(q * HEAD**-0.5, k.mT),
    lambda q, k: (0.5 * q) @ (k.permute(0, 1, 3, 2) / 2),
    lambda q, k: torch.einsum("bhid,bhjd->bhij", q, k).mul_(0.25),
    lambda q, k: torch.einsum("bkhd, bqhd -> bhqk", k.transpose(1, 2), q.transpose(1, 2)) / torch.tensor(16.0).sqrt(),
]
SOFTMAXES = [
    lambda s: s.softmax(-1),
    lambda s: F.softmax(s.float(), dim=3).type_as(s),
    lambda s: F.dropout(torch.softmax(s, -1, torch.float32).to(s.dtype), 0.5, training=False),
    lambda s: (e := (s - s.amax(-1, keepdim=True).detach()).exp()) / e.sum(-1, keepdim=True),
]
OUTPUTS = [
    lambda p, v: (p @ v).view(-1),
    lambda p, v: torch.matmul(p, v).transpose(1, 2).contiguous().view(-1),
    lambda p, v: torch.einsum("...ij,...jd->...id", p, v),
    lambda p, v: torch.einsum("bhqk,bkhd->bqhd", p, v.transpose(1, 2)),
]


def ones(s):
    return torch.ones(s.shape[-2:])


def positions(s, axis):
    return torch.arange(s.size(axis))


CAUSAL = [
    lambda s: s.masked_fill(ones(s).tril()[None, None] == 0, -INF),
    lambda s: s.masked_fill_(torch.ones_like(s, dtype=torch.bool).triu(1), -1e9),
    lambda s: s + torch.full(s.shape[-2:], -INF).triu_(diagonal=1),
    lambda s: torch.where(positions(s, -2)[:, None] >= positions(s, -1), s, torch.finfo(torch.float32).min),
    lambda s: s + torch.zeros_like(ones(s)).masked_fill_(~ones(s).bool().tril(), -INF),
    lambda s: s - 1e9 * (1 - torch.tril(torch.ones(9, 9)))[: s.size(-2), : s.size(-1)],
]


def operands(queries=5, keys=5, dtype=torch.float32):
    return [normal(2, tokens, 3, HEAD, dtype=dtype).transpose(1, 2) for tokens in (queries, keys, keys)]


def attend(q, k, v, masking=lambda s: s):
    return masking(q @ k.mT * 0.25).softmax(-1) @ v


def our_call(function, *arguments):
    """The arguments that our op gets."""
    with mock.patch.object(call, "output_op", wraps=call.output_op) as op:
        rewritten(function)(*arguments)
    return Forward(*op.call_args.args)


@property_test(
    scores=st.sampled_from(SCORES),
    masking=st.sampled_from(CAUSAL),
    softmax=st.sampled_from(SOFTMAXES),
    output=st.sampled_from(OUTPUTS),
    queries=st.integers(1, 7),
    keys=st.integers(1, 7),
    dynamic=st.booleans(),
)
def test_every_spelling_is_one_op(scores, masking, softmax, output, queries, keys, dynamic):
    def attention(q, k, v):
        return output(softmax(masking(scores(q, k))), v)

    assert replaced_in(attention, *operands(queries, keys), dynamic=dynamic) == WRITTEN_OUT


@pytest.mark.parametrize("masking", CAUSAL)
def test_a_triangle_that_the_graph_builds_needs_no_mask(masking):
    given = our_call(lambda q, k, v: attend(q, k, v, masking), *operands())
    assert given.causal and given.attn_mask is None


def spoilt_triangle(s):
    mask = ones(s).tril()
    mask[0].fill_(1)
    return s.masked_fill(mask == 0, -INF)


def triangle_with_other_data(s):
    mask = ones(s).tril()
    mask.data[0] = 1
    return s.masked_fill(mask == 0, -INF)


NOT_CAUSAL = {
    "changed through its data": triangle_with_other_data,
    "one key ahead": lambda s: s.masked_fill(ones(s).tril(1) == 0, -INF),
    "backwards": lambda s: s.masked_fill(ones(s).tril().T == 0, -INF),
    "changed through a view": spoilt_triangle,
    "a row that broadcasts": lambda s: s.masked_fill(torch.ones(1, 5).tril().expand(5, 5) == 0, -INF),
    "shifted positions": lambda s: s.masked_fill(positions(s, -1) > positions(s, -2)[:, None] + 1, -INF),
    "from the second row": lambda s: s.masked_fill(torch.ones(9, 9).tril()[1:6, :5] == 0, -INF),
    "the bits of integers": lambda s: s.masked_fill((~ones(s).long().tril() | 1) > 0, -INF),
    "a mild penalty": lambda s: s - 3 * ones(s).triu(1),
}


@pytest.mark.parametrize("name", quick_first(NOT_CAUSAL, 4))
def test_another_triangle_goes_in_as_a_mask(name):
    assert replaced_in(lambda q, k, v: attend(q, k, v, NOT_CAUSAL[name]), *operands()) == WRITTEN_OUT


def test_a_buffer_is_read_at_each_call():
    def attention(q, k, v, buffer):
        return attend(q, k, v, lambda s: s.masked_fill(buffer[:, :, :5, :5] == 0, -INF))

    compiled = rewritten(attention)
    for buffer in torch.ones(1, 1, 9, 9).tril(), torch.ones(1, 1, 9, 9).triu():
        assert_agrees(compiled, attention, *operands(), buffer)
    assert compiler.report().replaced == WRITTEN_OUT


BLINDING = {
    "a finite fill": lambda s, hidden: s.masked_fill(hidden, -1e9),
    "a finite fill and a triangle": lambda s, hidden: CAUSAL[1](s).masked_fill(hidden, -1e9),
    "a finite bias": lambda s, hidden: s + hidden * torch.finfo(torch.float32).min,
    "a finite bias and a triangle": lambda s, hidden: CAUSAL[0](s) + hidden * torch.finfo(torch.float32).min,
    "an infinite fill": lambda s, hidden: s.masked_fill(hidden, -INF),
    "an infinite fill and a triangle": lambda s, hidden: CAUSAL[2](s).where(~hidden, -INF),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BLINDING)
def test_a_query_that_sees_no_key_gets_what_it_did(name, backend):
    def attention(q, k, v, hidden):
        return attend(q, k, v, lambda s: BLINDING[name](s, hidden))

    if backend == "cuda":
        pytest.skip("the masks are built on the host")
    hidden = torch.tensor([[1, 1, 0, 0, 1], [1, 1, 1, 1, 1]]).bool()[:, None, None]
    with torch.set_grad_enabled("infinite" not in name):  # where NaN spreads to is no part of the maths
        assert replaced_in(attention, *operands(), hidden) == WRITTEN_OUT


FORMS = {
    "a learned bias": lambda q, k, v, t: attend(q, k, v, lambda s: (s - t[:5, :5]) / 2),
    "a learned temperature": lambda q, k, v, t: attend(q, k, v, lambda s: CAUSAL[0](s * t[:3, :1, None])),
    "a bias of one number": lambda q, k, v, t: attend(q, k, v, lambda s: s + t[0, 0].detach()),
    "a soft cap": lambda q, k, v, t: attend(q, k, v, lambda s: CAUSAL[0](2 * torch.tanh(s / 2))),
    "bmm": lambda q, k, v, t: torch.bmm(torch.baddbmm(t[:5, :5], q[0], k[0].mT, alpha=0.3).softmax(2), v[0]),
    "matrices": lambda q, k, v, t: attend(q[0, 0], k[0, 0], v[0, 0]),
    "one head of keys": lambda q, k, v, t: torch.einsum("bhid,bjd->bhij", q, k[:, 0]).softmax(-1) @ v[:, :1],
    "five axes": lambda q, k, v, t: attend(q[:, :, None], k[:, None], v[:, None]),
}


@pytest.mark.parametrize("name", quick_first(FORMS, 0))
@pytest.mark.parametrize("dynamic", quick_first([False, True]))
def test_a_form_is_found(name, dynamic):
    assert replaced_in(FORMS[name], *operands(), normal(9, 9), dynamic=dynamic) == WRITTEN_OUT


def test_heads_may_be_merged_for_bmm_and_split_for_the_mask():
    def attention(q, k, v, padding):
        batch, heads, tokens, _ = q.shape
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        scores = torch.bmm(q, k.transpose(1, 2)).view(batch, heads, tokens, tokens) / 4 + padding
        return torch.bmm(scores.view(-1, tokens, tokens).softmax(-1), v)

    compiled = rewritten(attention)
    for batch, tokens in (2, 5), (4, 6), (5, 7):
        arguments = *(normal(batch, 3, tokens, HEAD) for _ in range(3)), torch.randn(batch, 1, 1, tokens)
        assert_agrees(compiled, attention, *arguments)
    assert compiler.report().replaced == {"written-out attention": 2}  # static, and then dynamic


REPEATS = [
    lambda x: x.repeat_interleave(2, dim=1),
    lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 6, -1, HEAD),
    lambda x: x.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2),
]


def causal_op(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.ones(5, 5, dtype=torch.bool).tril(), scale=0.3)


@pytest.mark.parametrize("attention", [causal_op, lambda q, k, v: attend(q, k, v, CAUSAL[0])])
@pytest.mark.parametrize(
    ("repeat", "heads"), quick_first([*((one, 3) for one in REPEATS), (lambda x: x.repeat(1, 2, 1, 1), 6)])
)
def test_repeated_heads_are_read_once(attention, repeat, heads):
    def grouped(q, k, v):
        return attention(q, repeat(k), repeat(v))

    arguments = normal(2, 6, 5, HEAD), *operands()[1:]
    assert sum(replaced_in(grouped, *arguments).values()) == 1
    given = our_call(grouped, *arguments)
    assert given.causal and given.key.shape[1] == heads


NEAR_MISSES = {
    "a softmax over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "a mild fill": lambda q, k, v: attend(q, k, v, lambda s: s.masked_fill(ones(s).tril() == 0, -5)),
    "a mask after the softmax": lambda q, k, v: (q @ k.mT).softmax(-1).tril() @ v,
    "a factor for each key": lambda q, k, v: attend(q, k, v, lambda s: s * positions(s, -1)),
    "a mask that widens": lambda q, k, v: attend(q[:1], k[:1], v, lambda s: s + v[..., :5]),
    "weights that are returned": lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
    "two kinds of fill": lambda q, k, v: attend(q, k, v, lambda s: CAUSAL[0](s.masked_fill(v[..., :5] > 0, -1e9))),
    "a head that is too wide": lambda q, k, v: attend(*(x.repeat(1, 1, 1, 40) for x in (q, k, v))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert replaced_in(NEAR_MISSES[name], *operands()) == {}


def narrows_its_weights(q, k, v):
    return (q @ k.mT).softmax(-1).to(v.dtype) @ v


def ends_under_autocast(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    with torch.autocast("cpu"):
        return weights @ v


@pytest.mark.parametrize(
    ("attention", "dtype"), [(narrows_its_weights, torch.bfloat16), (ends_under_autocast, torch.float32)]
)
def test_scores_in_float32_stay_so_beside_narrower_values(attention, dtype):
    q, k, v = operands()
    assert replaced_in(attention, 4 * q, 4 * k, v.to(dtype)) == WRITTEN_OUT


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_autocast_rounds_the_mask_of_torchs_op(inner):
    def attention(q, k, v, mask):
        with torch.autocast("cpu"):
            return F.scaled_dot_product_attention(q, k, v, mask)

    arguments = *operands(), torch.zeros(5, 5).index_fill(0, torch.tensor(2), torch.finfo(torch.float32).min)
    torch.testing.assert_close(rewritten(attention, inner)(*arguments)[:, :, 2], attention(*arguments)[:, :, 2])
    assert compiler.report().replaced == {"attention": 1}


def with_dropout(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v


@pytest.mark.slow
def test_dropout_drops_its_share_and_backward_drops_the_same():
    q, v = torch.zeros(8, 4, HEAD, HEAD), torch.eye(HEAD).repeat(8, 4, 1, 1).requires_grad_()
    weights = rewritten(with_dropout, "aot_eager")(q, q, v)
    assert compiler.report().replaced == WRITTEN_OUT
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert weights.max().item() == pytest.approx(1 / HEAD / 0.75)
    weights.backward(v.detach())
    torch.testing.assert_close(v.grad, weights.mT)


def test_fallback_random_keeps_torchs_dropout():
    rewritten(with_dropout, options={"fallback_random": True})(*operands())
    assert compiler.report().left == WRITTEN_OUT


@pytest.mark.slow
@property_test(
    is_cross=st.booleans(), batch_first=st.booleans(), need_weights=st.booleans(), mask=st.sampled_from([None, 2, 3])
)
def test_torchs_multi_head_attention(is_cross, batch_first, need_weights, mask):
    layer = nn.MultiheadAttention(2 * HEAD, 2, batch_first=batch_first)
    names = [name for name, _ in layer.named_parameters()]

    def attention(x, memory, hidden, *parameters):
        memory = memory if is_cross else x
        masks = {} if mask is None else {"attn_mask": hidden, "key_padding_mask": torch.eye(4).bool().roll(1, 1)}
        given = (x, memory, memory), {"need_weights": need_weights, **masks}
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), *given)[0]

    hidden = torch.rand((8, 4, 4)[-(mask or 2) :]) < 0.5
    hidden[..., :2] = False
    parameters = [normal(*one.shape) / 4 for one in layer.parameters()]
    found = replaced_in(attention, normal(4, 4, 2 * HEAD), normal(4, 4, 2 * HEAD), hidden, *parameters)
    assert found == (WRITTEN_OUT if need_weights else {"attention": 1})
