"""A small Llama-style model for the demo. Its ops come from PyTorch or from our public API."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hpex_hidet import functional, kernels

Cache = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values so far."""

_EPS, _ROPE_BASE = 1e-5, 10_000.0


@dataclass(frozen=True)
class Ops:
    rms_norm: Callable[..., Tensor]
    rope: Callable[[Tensor, Tensor, Tensor], Tensor]
    attention: Callable[..., Tensor]
    linear: Callable[[Tensor, Tensor], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    head_loss: Callable[[Tensor, Tensor, Tensor], Tensor]


def _plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


PYTORCH = Ops(
    nn.functional.rms_norm,
    _plain_rope,
    nn.functional.scaled_dot_product_attention,
    nn.functional.linear,
    lambda gate, up: nn.functional.silu(gate) * up,
    lambda x, weight, target: nn.functional.cross_entropy(nn.functional.linear(x, weight).float(), target),
)
HPEX_HIDET = Ops(
    functional.rms_norm,
    kernels.apply_rotary_pos_emb,
    functional.scaled_dot_product_attention,
    functional.linear,
    functional.swiglu,
    functional.linear_cross_entropy,
)


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    kv_heads: int
    head: int
    mlp: int
    vocabulary: int

    @property
    def hidden(self) -> int:
        return self.heads * self.head


SIZE = Size(layers=4, heads=8, kv_heads=2, head=64, mlp=1408, vocabulary=4096)
EMULATED_SIZE = Size(layers=1, heads=2, kv_heads=1, head=64, mlp=128, vocabulary=256)


class _Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width).uniform_(0.5, 1.5))

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight.shape, self.weight, _EPS)


class _Attention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head, self.head_counts = size.head, [size.heads, size.kv_heads, size.kv_heads]
        self.qkv = nn.Linear(size.hidden, sum(self.head_counts) * size.head, bias=False)
        self.out = nn.Linear(size.hidden, size.hidden, bias=False)

    def forward(
        self, ops: Ops, x: Tensor, cos: Tensor, sin: Tensor, past: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        heads = ops.linear(x, self.qkv.weight).unflatten(-1, (-1, self.head)).transpose(1, 2)
        q, k, v = heads.split(self.head_counts, dim=1)
        q, k = ops.rope(q, cos, sin), ops.rope(k, cos, sin)
        if past:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        mixed = ops.attention(q, k, v, is_causal=past is None, enable_gqa=True)
        return ops.linear(mixed.transpose(1, 2).flatten(2), self.out.weight), (k, v)


class _Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention_norm, self.attention = _Norm(size.hidden), _Attention(size)
        self.mlp_norm = _Norm(size.hidden)
        self.gate_and_up = nn.Linear(size.hidden, 2 * size.mlp, bias=False)
        self.down = nn.Linear(size.mlp, size.hidden, bias=False)

    def forward(
        self, ops: Ops, x: Tensor, cos: Tensor, sin: Tensor, past: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        mixed, keys_and_values = self.attention(ops, self.attention_norm(ops, x), cos, sin, past)
        x = x + mixed
        gate, up = ops.linear(self.mlp_norm(ops, x), self.gate_and_up.weight).chunk(2, dim=-1)
        return x + ops.linear(ops.swiglu(gate, up), self.down.weight), keys_and_values


class TinyLlama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, size: Size, positions: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.hidden)
        self.layers = nn.ModuleList(_Layer(size) for _ in range(size.layers))
        self.norm, self.head = _Norm(size.hidden), nn.Linear(size.hidden, size.vocabulary, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):  # torch's default is so small that attention would barely matter
                nn.init.normal_(module.weight, std=module.in_features**-0.5)
        frequencies = _ROPE_BASE ** -(torch.arange(0, size.head, 2) / size.head)
        angles = torch.outer(torch.arange(positions), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ops: Ops, tokens: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        """Takes a prompt and no cache, or one token and a cache. Returns the next token's logits and the new cache."""
        x, new_cache = self._run_layers(ops, tokens, cache)
        return ops.linear(self.norm(ops, x[:, -1]), self.head.weight), new_cache

    def loss(self, ops: Ops, tokens: Tensor) -> Tensor:
        """Of predicting each token but the first."""
        x = self.norm(ops, self._run_layers(ops, tokens[:, :-1], None)[0])
        return ops.head_loss(x.flatten(0, 1), self.head.weight, tokens[:, 1:].flatten())

    def _run_layers(self, ops: Ops, tokens: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        start = cache[0][0].shape[2] if cache else 0
        cos, sin = (table[start : start + tokens.shape[1]] for table in (self.cos, self.sin))
        x, new_cache = self.embedding(tokens), []
        for index, layer in enumerate(self.layers):
            x, keys_and_values = layer(ops, x, cos, sin, cache[index] if cache else None)
            new_cache.append(keys_and_values)
        return x, new_cache
