"""Causal flash attention from tiles. The tensors are `[batch, heads, tokens, width]`."""

import math

import torch

from hpex_hidet import script, tuning
from hpex_hidet.script import arange, ceil_div, parallel, where


@script.kernel(
    space={"queries": [128, 64, 256], "keys": [128, 64, 256]},
    cuda_space={"queries": [64, 128], "keys": [64, 32]},
)
def flash_attention(q, k, v, out, *, width, queries, keys):
    batch, heads, tokens, _ = q.shape
    assert q.shape == k.shape == v.shape == out.shape and q.shape[3] == width
    for b, h, block in parallel(batch, heads, ceil_div(tokens, queries), threads=2 * queries):  # 16 rows a warp
        first = block * queries
        own = q[b, h, first : first + queries, :width]
        top, total = script.full(queries, 1, -math.inf), script.zeros(queries, 1)
        sums = script.zeros(queries, width)
        for key in range(0, min(first + queries, tokens), keys):
            scores = own @ k[b, h, key : key + keys, :width].T
            if key + keys > first + 1:  # some of these keys come after some of the queries
                scores = where(key + arange(keys) <= first + arange(queries).T, scores, -math.inf)
            new_top = max(top, scores.max(1) * width**-0.5)
            weights, shrink = math.exp(scores * width**-0.5 - new_top), math.exp(top - new_top)
            total = total * shrink + weights.sum(1)
            sums = sums * shrink + weights.to(v.dtype) @ v[b, h, key : key + keys, :width]
            top = new_top
        out[b, h, first : first + queries, :width] = sums / total


def reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v, out = (torch.randn(1, 8, 1024, 64, device=device) for _ in range(4))
    print(flash_attention.check(reference, q, k, v, out, width=64))
    print(flash_attention.tune(q, k, v, out, width=64))
    contenders = {"torch": lambda: reference(q, k, v), "tiles": lambda: flash_attention(q, k, v, out, width=64)}
    print(tuning.benchmark(contenders, check=False))
