"""Attention's dropout mask, as `_hpex_kernels.attention.dropout` defines it."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Philox4x32-7, on words held in int64. Products wrap around, and keep their bits."""
    (a, b, c, d), low_key, high_key = counter, seed, seed >> 32
    for _ in range(7):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (word & _WORD for word in (second >> 32 ^ b ^ low_key, second, first >> 32 ^ d ^ high_key, first))
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return [a, b, c, d]


def threshold(p: float) -> int:
    return round(p * 2**16)


def boost(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def mask(seed: Tensor, batch: int, heads: int, queries: int, keys: int, p: float) -> Tensor:
    """In int8, which is 1 where a weight is kept."""
    rows, runs = (batch, heads, queries), -(-keys // 32)
    counter = torch.meshgrid(*(torch.arange(size, device=seed.device) for size in (*rows, 4 * runs)), indexing="ij")
    words = torch.stack([word.view(*rows, runs, 4) for word in philox([*reversed(counter)], seed)], -2)
    bits = torch.stack([words & 0xFFFF, words >> 16], -1).flatten(-4)
    return (bits[..., :keys] >= threshold(p)).to(torch.int8)
