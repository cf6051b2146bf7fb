"""What a PyTorch user would call for attention. Each takes `(q, k, v, mask, dropout_p, causal)`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

Peers = dict[str, Callable[..., Tensor]]

_CUDA_BACKENDS = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool) -> Tensor:
    return scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, enable_gqa=q.shape[1] != k.shape[1])


def _with_backend(backend: SDPBackend, *arguments: Any) -> Tensor:
    with sdpa_kernel(backend):
        return _sdpa(*arguments)


def _repeated_heads(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """For the backends that have no GQA."""
    group = q.shape[1] // k.shape[1]
    return _sdpa(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), *rest)


def _folded(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """The query heads of a group become the queries of one head, so that each key is read once."""
    return attend(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v, *rest).reshape(*q.shape[:-1], -1)


@functools.lru_cache(maxsize=1)
def _causal_bias(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((queries, keys), -math.inf, dtype=dtype, device=device).triu(1)


def _unfused(q: Tensor, k: Tensor, v: Tensor, mask: None, dropout_p: float, causal: bool) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5).reshape(*k.shape[:2], -1, q.shape[-1]) @ k.mT
    if causal:
        scores.view(*q.shape[:-1], -1).add_(_causal_bias(q.shape[2], k.shape[2], q.dtype, q.device))
    return (scores.softmax(-1) @ v).view(*q.shape[:-1], -1)


def for_prompts(device: torch.device) -> Peers:
    if device.type != "cuda":
        return {"SDPA": _sdpa, "unfused": _unfused}
    backends = {name: functools.partial(_with_backend, backend) for name, backend in _CUDA_BACKENDS.items()}
    return {**backends, "SDPA, heads repeated": _repeated_heads}


def for_decoding(device: torch.device) -> Peers:
    return {**for_prompts(device), "SDPA, heads folded": functools.partial(_folded, _sdpa), "unfused": _unfused}


def for_padded(lengths: list[int], device: torch.device) -> Peers:
    """Causal attention, padded on the right. Each takes the lengths once more, as a last argument that it ignores."""
    real = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    visible = (real[:, :, None] & real[:, None]).tril()[:, None]

    def one_by_one(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        outputs = []
        for length, *sequence in zip(lengths, q.split(1), k.split(1), v.split(1), strict=True):
            own_q, own_k, own_v = (tensor[:, :, :length] for tensor in sequence)
            outputs.append(pad(_sdpa(own_q, own_k, own_v, None, 0.0, True), (0, 0, 0, q.shape[2] - length)))
        return torch.cat(outputs)

    return {"SDPA": lambda q, k, v, *rest: _sdpa(q, k, v, visible, 0.0, False), "SDPA on each sequence": one_by_one}
