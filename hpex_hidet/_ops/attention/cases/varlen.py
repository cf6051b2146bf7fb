import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from _hpex_kernels.kernel import ceil_div
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Inputs, Sample
from hpex_hidet._ops.attention.varlen import reference

fp32, bf16, fp16 = DTYPES
CAUSAL = -1, 0


class Batch(NamedTuple):
    queries: Sequence[int]
    keys: Sequence[int]
    heads: int = 4
    kv_heads: int = 2
    head: int = 64
    page_size: int | None = None
    spare: int = 0
    """Unused slots after each sequence's keys, which `seqused_k` hides."""

    def __str__(self) -> str:
        tokens = f"{len(self.queries)} sequences, {sum(self.queries)} x {sum(self.keys)} tokens"
        held = f", pages of {self.page_size}" if self.page_size else ", slots" if self.spare else ""
        return f"{tokens}, {self.heads}:{self.kv_heads} heads, {self.head}{held}"


class _WithSums(NamedTuple):
    lse: bool = True


def _integers(make: Inputs, values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=make.device)


def _boundaries(make: Inputs, lengths: Sequence[int]) -> Tensor:
    return _integers(make, [0, *itertools.accumulate(lengths)])


def operands(batch: Batch, dtype: torch.dtype, make: Inputs) -> tuple[Any, ...]:
    """The function's positional arguments, and then `seqused_k` and `block_table`. Unused entries of that are -1."""
    q, table = make.normal(sum(batch.queries), batch.heads, batch.head, dtype=dtype, scale=3), None
    slots = [length + batch.spare for length in batch.keys]
    leading, used = [sum(slots)], _integers(make, batch.keys) if batch.page_size or batch.spare else None
    if batch.page_size:
        pages = _integers(make, [ceil_div(length, batch.page_size) for length in batch.keys])
        is_used = torch.arange(int(pages.max()) + 1, device=make.device) < pages[:, None]
        leading = [int(pages.sum()) + 1, batch.page_size]
        table = torch.where(is_used, 0, -1).masked_scatter(is_used, make.normal(leading[0]).argsort()).int()
    k, v = (make.normal(*leading, batch.kv_heads, batch.head, dtype=dtype) for _ in "kv")
    cu_seq_k = None if batch.page_size else _boundaries(make, slots)
    return q, k, v, _boundaries(make, batch.queries), cu_seq_k, max(batch.queries), max(batch.keys), used, table


def ours(*arguments: Any, lse: bool = False, **options: Any) -> Any:
    *first, used, table = arguments
    options |= dict(return_aux=_WithSums() if lse else None, enable_gqa=True, seqused_k=used, block_table=table)
    result = functional.varlen_attn(*first, **options)
    return (result[0], result[1].to(first[0].dtype)) if lse else result


def plain(*arguments: Any, window_size: tuple[int, int] = (-1, -1), lse: bool = False, **options: Any) -> Any:
    q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, used, table = arguments
    scale = options.get("scale") or q.shape[-1] ** -0.5
    call = q, k, v, cu_seq_q, cu_seq_k, used, table, None, max_q, max_k, *window_size, scale, None, 0
    if not lse:
        return reference.forward(*call)
    out, ((tops, reciprocals),) = (both := reference.forward_with_statistics(*call))[0], both[1].detach().movedim(-1, 1)
    return out, (tops - reciprocals.log()).where(reciprocals != 0, -math.inf).to(q.dtype)


def sample(batch: Batch, dtype: torch.dtype, name: str = "", trains: bool = False, **options: Any) -> Sample:
    words = name, f"[{batch}]", SHORT_NAMES[dtype], *(f"{option}={value}" for option, value in options.items())
    label = " ".join(filter(None, (*words, "with gradients" * trains)))
    functions = partial(ours, **options), partial(plain, **options)
    return Sample(label, *functions, partial(operands, batch, dtype), (0, 1, 2) if trains else ())


_DECODING, _MIXED = ([1, 1, 1], [300, 17, 130]), ([70, 1, 0, 35], [150, 90, 5, 20])
SAMPLES = [
    sample(Batch(*_DECODING, page_size=16), bf16, window_size=CAUSAL),
    sample(Batch(*_MIXED, page_size=24), bf16, window_size=(40, 0)),
    sample(Batch([3, 1], [700, 45], 2, 1, 40, spare=9), fp32, window_size=(500, 1), lse=True, num_splits=3),
    sample(Batch([70, 1, 0, 35], [70, 9, 5, 20]), bf16, trains=True, window_size=CAUSAL, lse=True),
]


def _bad(
    label: str, error: type[Exception], message: str, paged: bool = True, **changes: Callable[..., Any]
) -> BadCall:
    names = "query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k", "seqused_k", "block_table"

    def attend(*arguments: Any) -> Any:
        call: dict[str, Any] = dict(zip(names, arguments, strict=True)) | {"enable_gqa": True}
        return functional.varlen_attn(**call | {name: change(call.get(name)) for name, change in changes.items()})

    batch = Batch([1, 2], [9, 5], head=8, page_size=4 if paged else None)
    return BadCall(label, attend, partial(operands, batch, bf16), error, message)


BAD_CALLS = [
    _bad("query's rank", ValueError, r"query must have shape \[tokens, heads, channels\]", query=lambda q: q[None]),
    _bad("keys without pages", ValueError, r"key must have shape \[pages, tokens", key=lambda k: k[0]),
    _bad("value's pages", ValueError, "value must have shape", value=lambda v: v[1:]),
    _bad("GQA not enabled", ValueError, "enable_gqa", enable_gqa=lambda _: False),
    _bad("heads", ValueError, "multiple of key's 2 heads, got 3", query=lambda q: q[:, :3]),
    _bad("long boundaries", TypeError, "cu_seq_q must have dtype torch.int32", cu_seq_q=Tensor.long),
    _bad("no lengths", ValueError, "seqused_k must be a tensor", seqused_k=lambda _: None),
    _bad("no boundaries", ValueError, "cu_seq_k must be a tensor", paged=False, cu_seq_k=lambda _: None),
    _bad("table's rows", ValueError, r"block_table must have shape \[2, 4\]", block_table=lambda table: table[:1]),
    _bad("max_q", TypeError, "max_q must be an integer, got float", max_q=float),
    _bad("window", ValueError, "window_size must have two", window_size=lambda _: (1, 2, 3)),
    _bad("splits", ValueError, "num_splits must be None or from 0 to 128, got -1", num_splits=lambda _: -1),
    _bad("a gradient", RuntimeError, "block_table is only for inference", query=Tensor.requires_grad_),
]


def _one_by_one(batch: Batch, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """Causal, for whole prompts or lone queries."""
    if batch.page_size:
        rows = [row[: ceil_div(length, batch.page_size)] for row, length in zip(rest[-1], batch.keys, strict=True)]
        keys, values = (
            [pool.index_select(0, row).flatten(0, 1)[:n] for row, n in zip(rows, batch.keys, strict=True)]
            for pool in (k, v)
        )
    else:
        keys, values = (list(pool.split(list(batch.keys))) for pool in (k, v))
    outputs = []
    for sequence in zip(q.split(list(batch.queries)), keys, values, strict=True):
        own_q, own_k, own_v = (tensor.transpose(0, 1)[None] for tensor in sequence)
        out = scaled_dot_product_attention(own_q, own_k, own_v, is_causal=own_q.shape[2] > 1, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


def _padded(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """For lone queries. Those of a group become the queries of one head."""
    used, pages = rest[-2], rest[-1].flatten().clamp(min=0)
    keys, values = (pool.index_select(0, pages).view(len(q), -1, *k.shape[2:]).transpose(1, 2) for pool in (k, v))
    mask = (torch.arange(keys.shape[2], device=q.device) < used[:, None])[:, None, None]
    return scaled_dot_product_attention(q.unflatten(1, (k.shape[2], -1)), keys, values, mask).flatten(1, 2)


def _torchs(*arguments: Any) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    *first, used, table = arguments
    return varlen_attn(*first, window_size=CAUSAL, enable_gqa=True, seqused_k=used, block_table=table)


def _peers(batch: Batch, device: torch.device) -> dict[str, Callable[..., Any]]:
    peers: dict[str, Callable[..., Any]] = {"SDPA on each sequence": partial(_one_by_one, batch)}
    if batch.page_size:
        peers["gather and SDPA"] = _padded
    return peers | ({"varlen_attn": _torchs} if device.type == "cuda" else {})


def benchmarks(device: torch.device) -> list[Benchmark]:
    on_gpu, models = device.type == "cuda", {"SmolLM2": (9, 3, 64), "Llama-3-8B": (32, 8, 128)}
    caches = [200 + 613 * i % 3900 for i in range(64 if on_gpu else 16)]
    prompts = [60 + 613 * i % (2000 if on_gpu else 700) for i in range(16 if on_gpu else 6)]
    found = []
    for name, (heads, kv_heads, head) in models.items():
        for page_size in (16, 256):
            batch = Batch([1] * len(caches), caches, heads, kv_heads, head, page_size)
            case, moved = (
                sample(batch, bf16, name, window_size=CAUSAL),
                2 * sum(caches) * kv_heads * head * bf16.itemsize,
            )
            found.append(Benchmark("Paged attention decode", case, partial(_peers, batch), moved))
        batch, flops = Batch(prompts, prompts, heads, kv_heads, head), 2 * heads * head * sum(n * n for n in prompts)
        case = sample(batch, bf16, name, window_size=CAUSAL)
        found.append(Benchmark("Packed attention forward", case, partial(_peers, batch), flops=flops))
    return found
