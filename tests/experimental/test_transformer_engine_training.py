"""Whole training runs in FP8."""

import io
from functools import partial
from statistics import mean

import pytest
import torch
from torch import nn
from torch.nn import functional

import launchers
from fp8_layers import assert_identical
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling
from hpex_hidet.optimizers import FusedAdamW
from places import SUPPORT

VOCABULARY, WIDTH, HEADS, TOKENS, BATCH = 32, 64, 2, 32, 16
RECIPE = DelayedScaling(amax_history_len=16, amax_compute_algo="max")


class Bfloat16Linear(te.Linear):
    """The arithmetic of a bfloat16 matmul, which torch is slow at on most CPUs."""

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return functional.linear(x.bfloat16().float(), self.weight.bfloat16().float(), self.bias).bfloat16()


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.attention, self.out = linear(WIDTH, 3 * WIDTH), te.FusedAttention(), linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(linear(WIDTH, 2 * WIDTH), nn.GELU(), linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attention(q, k, v, None, True, "None").transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, linear, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        linear = partial(linear, device="cpu")
        self.words, self.places = (nn.Parameter(0.02 * torch.randn(rows, WIDTH)) for rows in (VOCABULARY, TOKENS))
        self.layers = nn.Sequential(Block(linear), Block(linear), nn.LayerNorm(WIDTH), linear(WIDTH, VOCABULARY))

    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layers(functional.embedding(tokens, self.words) + self.places).float()


def text(number):
    """Each token is drawn from odds that the last two set, so the loss has a floor, and attention is needed."""
    odds = 1.5 * torch.randn(2, VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + number)
    tokens = [*torch.randint(VOCABULARY, (2, BATCH), generator=generator)]
    while len(tokens) <= TOKENS:
        tokens.append((odds[0, tokens[-1]] + odds[1, tokens[-2]]).softmax(-1).multinomial(1, generator=generator)[:, 0])
    return torch.stack(tokens, 1)


def train(model, optimizer, steps, enabled=True):
    losses = []
    for number in steps:
        optimizer.param_groups[0]["lr"] = 3e-3 * min((number + 1) / 10, 1, (205 - number) / 60)
        tokens = text(number)
        with te.fp8_autocast(enabled, RECIPE):
            loss = functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def with_optimizer(model):
    return model, FusedAdamW(model.parameters())


@pytest.mark.slow
def test_hybrid_fp8_ends_within_two_percent_of_bfloat16():
    fp8 = train(*with_optimizer(model := Transformer(te.Linear)), range(200))
    bfloat16 = train(*with_optimizer(Transformer(Bfloat16Linear)), range(200), enabled=False)
    print(f"first loss {fp8[0]:.4f}; last 20: FP8 {mean(fp8[-20:]):.4f}, bfloat16 {mean(bfloat16[-20:]):.4f}")
    assert {module.run_cnt for module in model.modules() if hasattr(module, "run_cnt")} == {200}
    assert 1 < mean(bfloat16[-20:]) < 0.7 * bfloat16[0]
    assert mean(fp8[-20:]) == pytest.approx(mean(bfloat16[-20:]), rel=0.02)


@pytest.mark.slow
def test_resuming_from_a_checkpoint_is_bit_identical():
    model, optimizer = with_optimizer(Transformer(te.Linear))
    train(model, optimizer, range(5))
    torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file := io.BytesIO())
    expected = train(model, optimizer, range(5, 10))

    resumed, its_optimizer = with_optimizer(Transformer(te.Linear, seed=1))
    weights, moments, random_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    its_optimizer.load_state_dict(moments)
    torch.set_rng_state(random_state)  # gradients are rounded at random
    assert train(resumed, its_optimizer, range(5, 10)) == expected
    assert_identical(resumed.state_dict(), model.state_dict())


@pytest.mark.slow
def test_two_ranks():
    output = launchers.torchrun(SUPPORT / "fp8_ranks.py")
    assert all(f"10 scenarios passed on rank {rank}" in output for rank in (0, 1))
