"""A compiled backward pass sees the random numbers of its forward pass, however much it computes again."""

import pytest
import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from hpex_hidet.functional import scaled_dot_product_attention as attention
from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels import FusedSDPA

_operators.install()
pytestmark = pytest.mark.slow

WAYS = {
    "function": lambda *qkv: attention(*qkv, dropout_p=0.5),
    "class": lambda *qkv: FusedSDPA.apply(*qkv, None, 0.5),
    "operator": lambda *qkv: torch.ops.hpu.sdpa_fwd(*qkv, None, 0.5, 0.125, False, "None", None, "left")[0],
    "checkpoint": lambda *qkv: checkpoint(attention, *qkv, dropout_p=0.5, use_reentrant=False),
}


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("compiler", ["aot_eager_decomp_partition", "inductor"])
@pytest.mark.parametrize("budget", [1.0, 0.8, 0.1, 0.0])
@pytest.mark.parametrize("way", WAYS)
def test_backward_has_forwards_dropout_mask(way, budget, compiler):
    q, k, grad = torch.randn(3, 1, 2, 64, 64)
    identity = torch.eye(64).repeat(1, 2, 1, 1).requires_grad_()
    with config.patch(activation_memory_budget=budget):
        first, second = compiled(lambda *qkv: [WAYS[way](*qkv) for _ in range(2)], compiler)(q, k, identity)
        (dv,) = torch.autograd.grad([first, second], identity, [grad, grad])
    assert not torch.equal(first, second)
    torch.testing.assert_close(dv, (first + second).mT @ grad)


@pytest.mark.parametrize("compiler", ["aot_eager_decomp_partition", "inductor"])
@pytest.mark.parametrize("budget", [0.8, 0.1, 0.0])
def test_backward_has_forwards_stochastic_rounding(budget, compiler):
    def product(x, weight):
        return torch.ops.hpu.cast_to_fp8_v2(x, None, True, False, torch.float8_e5m2)[0].float() * weight

    x, weight = torch.randn(64, 64), torch.ones(64, 64, requires_grad=True)
    with config.patch(activation_memory_budget=budget):
        out = compiled(product, compiler)(x, weight)
        assert torch.equal(torch.autograd.grad(out.sum(), weight)[0], out)
