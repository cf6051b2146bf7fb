"""Rotary embeddings."""

import pytest
import torch
from hypothesis import strategies as st

from helpers import property_test, quick_first
from rewriting import normal, replaced_in

HEAD = 16
HALVES = [
    lambda x: x.chunk(2, dim=-1),
    lambda x: (x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]),
    lambda x: torch.split(x, HEAD // 2, -1),
    lambda x: x.unflatten(-1, (2, -1)).unbind(-2),
]
NEIGHBOURS = [
    lambda x: (x[..., ::2], x[..., 1::2]),
    lambda x: x.reshape(*x.shape[:-1], -1, 2).unbind(-1),
    lambda x: ((pairs := x.view(*x.shape[:-1], -1, 2))[..., 0], pairs[..., 1]),
]


def cat(a, b):
    return torch.cat((a, b), dim=-1)


def interleave(a, b):
    return torch.stack([a, b], -1).flatten(-2)


def with_quarter_turn(x, a, b, join, cos, sin):
    return x * join(cos, cos) + join(sin, sin) * join(-b, a)


def by_halves(x, a, b, join, cos, sin):
    return join(a * cos - b * sin, a * sin + cos * b)


def the_other_way(x, a, b, join, cos, sin):
    return join(a * cos + b * sin, a * (-sin) + b * cos)


@property_test(
    pairing=st.sampled_from([*((cut, cat) for cut in HALVES), *((cut, interleave) for cut in NEIGHBOURS)]),
    rotate=st.sampled_from([with_quarter_turn, by_halves, the_other_way]),
    tokens=st.integers(1, 5),
    is_transposed=st.booleans(),
    dynamic=st.booleans(),
)
def test_every_spelling_is_one_op(pairing, rotate, tokens, is_transposed, dynamic):
    cut, join = pairing

    def rope(x, table):
        x = x.transpose(1, 2) if is_transposed else x
        return rotate(x, *cut(x), join, *table.chunk(2, -1))

    x = normal(2, tokens, 3, HEAD) if is_transposed else normal(2, 3, tokens, HEAD)
    assert replaced_in(rope, x, normal(tokens, HEAD), dynamic=dynamic) == {"rope": 1}


@pytest.mark.parametrize("dtype", quick_first([torch.float32, torch.bfloat16], 0))
def test_a_product_of_complex_numbers(dtype):
    def rope(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)[:, None]
        numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(numbers * turns).flatten(3).type_as(x)

    assert replaced_in(rope, normal(2, 5, 3, HEAD, dtype=dtype), normal(5, HEAD // 2)) == {"rope": 1}


NEAR_MISSES = {
    "no sign": lambda x, a, b, cos, sin: x * cat(cos, cos) + cat(b, a) * cat(sin, sin),
    "halves not swapped": lambda x, a, b, cos, sin: x * cat(cos, cos) + cat(-a, b) * cat(sin, sin),
    "a reflection": lambda x, a, b, cos, sin: cat(a * cos + b * sin, a * sin - b * cos),
    "two pairings": lambda x, a, b, cos, sin: interleave(a * cos - b * sin, a * sin + b * cos),
    "another axis": lambda x, a, b, cos, sin: torch.cat((a * cos - b * sin, a * sin + b * cos), 0),
    "another tensor": lambda x, a, b, cos, sin: x.sin() * cat(cos, cos) + cat(-b, a) * cat(sin, sin),
    "one angle a row": lambda x, a, b, cos, sin: x * cos[:, :1] + cat(-b, a) * sin[:, :1],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    def rope(x, cos, sin):
        return NEAR_MISSES[name](x, *x.chunk(2, -1), cos, sin)

    assert replaced_in(rope, normal(2, 5, HEAD), normal(5, HEAD // 2), normal(5, HEAD // 2)) == {}
