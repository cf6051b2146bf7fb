"""Attention's dropout mask, as `_hpex_kernels.attention.dropout` defines it."""

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import philox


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
