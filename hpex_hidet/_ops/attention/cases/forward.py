import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Inputs, Sample
from hpex_hidet._ops.attention import reference
from hpex_hidet._ops.attention.cases import peers as attention_peers
from hpex_hidet.kernels import FusedSDPA

fp32, bf16, fp16 = DTYPES


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head: int
    value_head: int | None = None

    def __str__(self) -> str:
        channels = f"{self.head}/{self.value_head}" if self.value_head else self.head
        return f"{self.batch} x {self.heads}:{self.kv_heads} heads, {self.queries} x {self.keys} tokens, {channels}"


def _padding(make: Inputs, shape: Shape) -> Tensor:
    """`[B, 1, 1, S]`, with more padding on the left of each later sequence."""
    first = torch.arange(shape.batch, device=make.device) * shape.keys // shape.batch
    return (torch.arange(shape.keys, device=make.device) >= first[:, None])[:, None, None]


def _scattered(make: Inputs, shape: Shape) -> Tensor:
    """`[B, H, L, S]`, in which some rows see nothing."""
    rows = shape.batch, shape.heads, shape.queries
    return make.booleans(*rows, shape.keys) & make.booleans(*rows, 1, share_true=0.8)


def _lowest(make: Inputs, shape: Shape, dtype: torch.dtype) -> Tensor:
    """`[B, 1, L, S]` as transformers builds it, so that some rows hold the lowest finite value everywhere."""
    visible = _scattered(make, shape)[:, :1]
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


def _bias(make: Inputs, shape: Shape) -> Tensor:
    """`[H, L, S]` in float32, with some -inf."""
    sizes = shape.heads, shape.queries, shape.keys
    return make.normal(*sizes, scale=3).masked_fill(~make.booleans(*sizes), -math.inf)


MASKS: dict[str, Callable[[Inputs, Shape, torch.dtype], Tensor | None]] = {
    "": lambda make, shape, dtype: None,
    "padding": lambda make, shape, dtype: _padding(make, shape),
    "scattered": lambda make, shape, dtype: _scattered(make, shape),
    "lowest": _lowest,
    "bias": lambda make, shape, dtype: _bias(make, shape),
}


def plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    seed = torch.randint(2**63 - 1, (1,), device=q.device) if dropout_p else None
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return reference.forward(q, k, v, mask, None, seed, causal, scale, dropout_p, softcap, sinks)


def sample(shape: Shape, dtype: torch.dtype, mask: str = "", causal: bool = False, name: str = "") -> Sample:
    def arguments(make: Inputs) -> tuple[Any, ...]:
        # As a model has them: q is a transposed projection. Its scale makes the softmax peaked.
        q = make.normal(shape.batch, shape.queries, shape.heads, shape.head, dtype=dtype, scale=3).transpose(1, 2)
        k = make.normal(shape.batch, shape.kv_heads, shape.keys, shape.head, dtype=dtype)
        v = make.normal(shape.batch, shape.kv_heads, shape.keys, shape.value_head or shape.head, dtype=dtype)
        return q, k, v, MASKS[mask](make, shape, dtype), 0.0, causal

    words = name, f"[{shape}]", SHORT_NAMES[dtype], "causal" if causal else "", f"{mask} mask" if mask else ""
    return Sample(" ".join(filter(None, words)), FusedSDPA.apply, plain, arguments)


def _tensors(make: Inputs, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [make.normal(*shape, dtype=bf16) for shape in shapes]


SAMPLES = [
    *(sample(Shape(2, 4, 2, 150, 150, 64), dtype, causal=True) for dtype in DTYPES),
    sample(Shape(1, 2, 2, 77, 333, 128), bf16),
    sample(Shape(2, 3, 1, 40, 130, 64), bf16, "padding"),
    sample(Shape(2, 2, 2, 45, 71, 80, 48), fp16, "scattered", causal=True),
    sample(Shape(2, 2, 1, 33, 70, 32), fp32, "lowest"),
    sample(Shape(2, 2, 1, 33, 70, 256), bf16, "lowest"),
    sample(Shape(1, 2, 2, 35, 67, 19, 7), bf16, "bias"),
    sample(Shape(1, 1, 1, 20, 50, 512), fp16),
    *(sample(Shape(1, 8, 2, 1, 1100, 128), dtype, name="decode") for dtype in DTYPES),
    sample(Shape(3, 9, 3, 1, 530, 64), bf16, "padding", name="decode"),
    sample(Shape(2, 2, 2, 3, 600, 40, 24), fp32, "scattered", name="decode"),
    sample(Shape(1, 19, 1, 1, 700, 33), fp16, "lowest", name="decode"),
    Sample("rank 3", FusedSDPA.apply, plain, lambda m: _tensors(m, (3, 40, 128), (3, 50, 128), (1, 50, 128))),
    Sample(
        "rank 5, negative scale",
        FusedSDPA.apply,
        plain,
        lambda make: (
            *_tensors(make, (2, 2, 3, 20, 64), (2, 2, 1, 30, 64), (1, 2, 1, 30, 64)),
            *(make.booleans(2, 1, 1, 20, 30), 0.0, False, -0.3),
        ),
    ),
    Sample(
        "functional, misaligned",
        functional.scaled_dot_product_attention,
        plain,
        lambda make: [make.misaligned(1, 2, 40, 64, dtype=bf16) for _ in "qkv"],
    ),
]

_QKV = (2, 4, 5, 8)


def _bad(label: str, error: type[Exception], message: str, *shapes: tuple[int, ...], rest: Any = ()) -> BadCall:
    """A call whose first tensors have the given shapes, and the others a good one."""
    all_shapes = shapes + (_QKV,) * (3 - len(shapes))
    return BadCall(label, FusedSDPA.apply, lambda make: (*_tensors(make, *all_shapes), *rest), error, message)


BAD_CALLS = [
    _bad("rank 1", ValueError, "query must have axes of tokens", (8,)),
    _bad("key's channels", ValueError, r"key must have shape .*8\].*got \[2, 4, 5, 7\]", _QKV, (2, 4, 5, 7)),
    _bad("value's length", ValueError, "value must have shape", _QKV, _QKV, (2, 4, 6, 8)),
    _bad("batch", ValueError, "key must broadcast", _QKV, (3, 4, 5, 8)),
    _bad("heads", RuntimeError, "multiple of key's 3 heads, got 4", _QKV, (2, 3, 5, 8), (2, 3, 5, 8)),
    _bad("wide head", ValueError, "at most 512 channels", _QKV, _QKV, (2, 4, 5, 513)),
    _bad("mask's shape", ValueError, r"attn_mask must broadcast to \[2, 4, 5, 5\]", _QKV, _QKV, _QKV, (2, 5)),
    _bad("mask's type", TypeError, "attn_mask must be a tensor", rest=([True],)),
    _bad("negative dropout", ValueError, "dropout_p must be between 0 and 1", rest=(None, -0.1)),
    _bad("scale", TypeError, "scale must be a number, got str", rest=(None, 0.0, False, "1")),
    BadCall("mixed dtypes", FusedSDPA.apply, lambda m: (m.normal(*_QKV), *_tensors(m, _QKV, _QKV)), TypeError, "key"),
    BadCall(
        "integer mask",
        FusedSDPA.apply,
        lambda make: (*_tensors(make, _QKV, _QKV, _QKV), make.integers(5, 5, below=2)),
        TypeError,
        "attn_mask.*int64",
    ),
    BadCall(
        "GQA not enabled",
        functional.scaled_dot_product_attention,
        lambda make: _tensors(make, _QKV, (2, 2, 5, 8), (2, 2, 5, 8)),
        ValueError,
        "enable_gqa",
    ),
]


def benchmarks(device: torch.device) -> list[Benchmark]:
    batch, tokens = (4, 2048) if device.type == "cuda" else (1, 1024)
    prompts = {
        "BERT": Shape(2 * batch, 12, 12, 512, 512, 64),
        "SmolLM2": Shape(batch, 9, 3, 2 * tokens, 2 * tokens, 64),
        "Llama-3-8B": Shape(batch, 32, 8, tokens, tokens, 128),
    }
    decodes = {
        "SmolLM2": Shape(8, 9, 3, 1, 4096, 64),
        "Llama-3-8B": Shape(batch, 32, 8, 1, 4096, 128),
        "Qwen2-7B": Shape(4, 28, 4, 1, 4096, 128),
    }
    benchmarks = []
    for dtype in (bf16, fp32):
        for causal in (False, True):
            group = f"Attention forward, {SHORT_NAMES[dtype]}{', causal' if causal else ''}"
            for name, shape in prompts.items():
                flops = shape.batch * shape.heads * shape.queries * shape.keys * shape.head * (2 if causal else 4)
                case = sample(shape, dtype, causal=causal, name=name)
                benchmarks.append(Benchmark(group, case, attention_peers.for_prompts, flops=flops))
        for name, shape in decodes.items():
            moved = 2 * shape.batch * shape.kv_heads * shape.keys * shape.head * dtype.itemsize
            benchmarks.append(
                Benchmark("Attention decode", sample(shape, dtype, name=name), attention_peers.for_decoding, moved)
            )
    return benchmarks
