import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened


def _quarter_turn(x: Tensor, pairing: str) -> Tensor:
    """Turns each pair (a, b) into (-b, a)."""
    if pairing == "halves":
        half = x.shape[-1] // 2
        return torch.cat((-x[..., half:], x[..., :half]), -1)
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rotate(
    p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None, pairing: str, backward: bool, dtype: torch.dtype
) -> Tensor:
    if ids is not None:
        cos, sin = torch.nn.functional.embedding(ids, cos), torch.nn.functional.embedding(ids, sin)
    if pairing == "cached":
        cos, sin = cos[..., ::2].repeat_interleave(2, -1), cos[..., 1::2].repeat_interleave(2, -1)
    rotary = cos.shape[-1]
    x = widened(p[..., :rotary])
    y = x * cos - _quarter_turn(x * sin, pairing) if backward else x * cos + _quarter_turn(x, pairing) * sin
    return y.to(dtype) if rotary == p.shape[-1] else torch.cat((y.to(dtype), p[..., rotary:].to(dtype)), -1)


def tables(grad: Tensor, p: Tensor, cos: Tensor, ids: Tensor | None, pairing: str) -> tuple[Tensor, Tensor]:
    rotary = cos.shape[-1]
    g, x = widened(grad[..., :rotary]), widened(p[..., :rotary])

    def summed(terms: Tensor) -> Tensor:
        if ids is None:
            return terms.sum_to_size(cos.shape)
        by_token = terms.sum_to_size(*ids.shape, rotary).reshape(ids.numel(), rotary)
        return terms.new_zeros(cos.shape).index_add_(0, ids.flatten(), by_token)

    dcos, dsin = summed(g * x), summed(g * _quarter_turn(x, pairing))
    if pairing != "cached":
        return dcos, dsin
    return torch.stack([each[..., ::2] + each[..., 1::2] for each in (dcos, dsin)], -1).flatten(-2), dcos.new_empty(0)
