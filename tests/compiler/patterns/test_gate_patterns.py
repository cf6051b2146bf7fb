"""Gates and GELU."""

import math

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import property_test, quick_first
from rewriting import normal, replaced_in

SLOPE = math.sqrt(2 / math.pi)
SILUS = [F.silu, lambda x: x * torch.sigmoid(x), lambda x: x.sigmoid() * x, lambda x: x / (1 + torch.exp(-x))]
GELUS = {
    "GPT-2's": lambda x: 0.5 * x * (1.0 + torch.tanh(SLOPE * (x + 0.044715 * torch.pow(x, 3.0)))),
    "factored": lambda x: x * 0.5 * (1 + torch.tanh(x * 0.7978845608028654 * (1 + 0.044715 * x * x))),
    "with a tensor": lambda x: x / 2 * (torch.tanh(torch.tensor(2 / math.pi).sqrt() * (0.044715 * x**3 + x)) + 1),
    "torch's estimate": lambda x: F.gelu(x, approximate="tanh"),
    "torch's": F.gelu,
    "BERT's": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "by the distribution": lambda x: x * (0.5 + 0.5 * torch.erf(x * 2**-0.5)),
    "CLIP's": lambda x: x * torch.sigmoid(1.702 * x),
}
CUTS = [
    lambda both: both.chunk(2, -1),
    lambda both: both.split(8, dim=-1),
    lambda both: (both[..., :8], both[..., 8:]),
    lambda both: both.chunk(2, -1)[::-1],
    lambda both: (both[..., :8].sin(), both[..., 8:] * 2),
]


@property_test(
    silu=st.sampled_from(SILUS),
    cut=st.sampled_from(CUTS),
    is_up_first=st.booleans(),
    rows=st.lists(st.integers(1, 4), max_size=3),
    dynamic=st.booleans(),
)
def test_every_spelling_of_swiglu_is_one_op(silu, cut, is_up_first, rows, dynamic):
    def gate(both):
        x, up = cut(both)
        return up * silu(x) if is_up_first else silu(x) * up

    assert replaced_in(gate, normal(*rows, 16), dynamic=dynamic) == {"gate": 1}


@pytest.mark.parametrize("name", quick_first(GELUS, 2))
def test_a_gelu_is_found_alone_and_as_a_gate(name):
    def both(x, y, up):
        return GELUS[name](x), GELUS[name](y) * up

    assert replaced_in(both, normal(3, 8), normal(3, 8), normal(3, 8)) == {"activation": 1, "gate": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "gate",
    [
        lambda x, up: F.silu(x.float()).type_as(x) * up,
        lambda x, up: F.silu(x.float()) * up,
        lambda x, up: (F.relu(x) * up).float(),
        lambda x, up: (F.silu(x.T) * up.T.contiguous()).T.view(-1),
    ],
)
def test_a_gate_keeps_its_dtype_and_strides(gate):
    assert replaced_in(gate, normal(3, 8, dtype=torch.bfloat16), normal(3, 8, dtype=torch.bfloat16)) == {"gate": 1}


NEAR_MISSES = {
    "GLU": lambda x, up: torch.sigmoid(x) * up,
    "another slope": lambda x, up: x * torch.sigmoid(1.5 * x) * up,
    "another cubic": lambda x, up: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.0447 * x**3))),
    "no half": lambda x, up: x * (1 + torch.erf(x / math.sqrt(2))),
    "a factor that broadcasts": lambda x, up: F.silu(x) * up[0],
    "a quotient": lambda x, up: F.silu(x) / (up * up + 1),
    "an activation that is used again": lambda x, up: ((y := F.silu(x)) * up, y),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert replaced_in(NEAR_MISSES[name], normal(3, 8), normal(3, 8)) == {}
