from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hpex_hidet._cases.case import (
    DTYPES,
    SHORT_NAMES,
    BadCall,
    Benchmark,
    Cases,
    Inputs,
    MakeArguments,
    Sample,
    both_passes,
)
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.rope import rotate_op
from hpex_hidet._ops.rope.reference import rotate
from hpex_hidet.kernels import (
    RotaryPosEmbeddingHelperV1,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingHelperV3,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)

fp32, bf16, fp16 = DTYPES
v1, v2, v3 = RotaryPosEmbeddingHelperV1.apply, RotaryPosEmbeddingHelperV2.apply, RotaryPosEmbeddingHelperV3.apply


def _result_dtype(*tensors: Tensor) -> torch.dtype:
    return max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.itemsize)


def plain_v1(p: Tensor, cos: Tensor, sin: Tensor, offset: int) -> Tensor:
    axis = -1 if cos.shape[-1] > p.shape[-1] else 0
    return plain_v2(p, cos.narrow(axis, offset, p.shape[axis]), sin.narrow(axis, offset, p.shape[axis]), None)


def plain_v2(p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None) -> Tensor:
    if ids is not None:
        cos, sin, ids = cos[0, 0], sin[0, 0], ids[:, None]
    return rotate(p, cos, sin, ids, "halves", False, _result_dtype(p, cos, sin))


def plain_v3(p: Tensor, cache: Tensor) -> Tensor:
    table = cache[: len(p)].reshape(len(p), -1, 1, 2 * cache.shape[-2])
    return rotate(p, table, table, None, "cached", False, p.dtype)


def pairwise(p: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return apply_rotary_pos_emb(p, cos, sin, None, 0, RotaryPosEmbeddingMode.PAIRWISE)


def plain_pairwise(p: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(p, cos, sin, None, "neighbours", False, _result_dtype(p, cos, sin))


def _tensors(make: Inputs, p: tuple[int, ...], table: tuple[int, ...], *dtypes: torch.dtype) -> list[Tensor]:
    """p, cos and sin. The tables are random, so a kernel that assumes anything of them fails."""
    return [make.normal(*shape, dtype=dtype) for shape, dtype in zip((p, table, table), dtypes * 3, strict=False)]


def _llama(make: Inputs, shape: tuple[int, ...], dtype: torch.dtype, indexed: bool) -> tuple[Tensor | None, ...]:
    """`shape` is the projection's, `[batch, tokens, heads, channels]`."""
    batch, tokens, _, width = shape
    p, cos, sin = _tensors(make, shape, (1, 1, 2 * tokens, width) if indexed else (batch, 1, tokens, width), dtype)
    return p.transpose(1, 2), cos, sin, make.integers(batch, tokens, below=2 * tokens) if indexed else None


def llama_sample(shape: tuple[int, ...], dtype: torch.dtype, indexed: bool, name: str = "V2") -> Sample:
    label = f"{name} {list(shape)} {SHORT_NAMES[dtype]}{' with ids' if indexed else ''}"
    return Sample(label, v2, plain_v2, partial(_llama, shape=shape, dtype=dtype, indexed=indexed), gradients=(0,))


def _sample(
    label: str, function: Callable[..., Tensor], reference: Callable[..., Tensor], make: MakeArguments
) -> Sample:
    return Sample(label, function, reference, make, gradients=(0,))


SAMPLES = [
    *(llama_sample((2, 19, 3, 64), dtype, indexed=True) for dtype in DTYPES),
    llama_sample((2, 7, 5, 128), bf16, indexed=False),
    llama_sample((3, 5, 2, 22), fp16, indexed=False),
    _sample(
        "V2, fp32 tables", v2, plain_v2, lambda m: (*_tensors(m, (2, 3, 70, 80), (70, 80), bf16, fp32, fp32), None)
    ),
    _sample("V1, channel offset", v1, plain_v1, lambda m: (*_tensors(m, (9, 2, 3, 32), (9, 1, 1, 35), fp32), 3)),
    _sample("V1, row offset", v1, plain_v1, lambda m: (*_tensors(m, (9, 6, 32), (20, 1, 32), fp32), 5)),
    _sample("V3, half rotated", v3, plain_v3, lambda m: (m.normal(9, 2, 3, 64, dtype=bf16), m.normal(12, 2, 16, 2))),
    _sample("V3, odd width", v3, plain_v3, lambda m: (m.normal(9, 2, 3, 31), m.normal(9, 5, 2))),
    _sample("pairwise", pairwise, plain_pairwise, lambda m: _tensors(m, (2, 9, 3, 64), (1, 9, 1, 64), bf16)),
    _sample(
        "pairwise, six axes",
        pairwise,
        plain_pairwise,
        lambda m: _tensors(m, (2, 3, 2, 3, 2, 26), (3, 1, 3, 1, 26), fp32),
    ),
]


def with_learned_tables(sample: Sample) -> Sample:
    return replace(sample, label=f"{sample.label}, learned", gradients=(0, 1) if sample.function is v3 else (0, 1, 2))


_LEARNED = "V2 [2, 19, 3, 64] fp32 with ids", "V2 [2, 7, 5, 128] bf16", "V3, odd width"
SAMPLES += [with_learned_tables(sample) for sample in SAMPLES if sample.label in _LEARNED]


def _zeros(make: Inputs, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.zeros(shape, device=make.device) for shape in shapes]


_P, _TABLE = (2, 3, 4, 8), (1, 1, 4, 8)
BAD_CALLS = [
    BadCall("odd width", v2, lambda m: (*_zeros(m, (2, 7), (7,), (7,)), None), ValueError, "p must have an even"),
    BadCall("half-width table", v2, lambda m: (*_zeros(m, _P, (4, 4), _TABLE), None), ValueError, "cos must have 8"),
    BadCall("short table", v2, lambda m: (*_zeros(m, _P, _TABLE, (3, 8)), None), ValueError, "sin must broadcast"),
    BadCall("float ids", v2, lambda m: _zeros(m, _P, _TABLE, _TABLE, (2, 4)), TypeError, "position_ids.*float32"),
    BadCall("ids' shape", v2, lambda m: _zeros(m, _P, _TABLE, _TABLE, (2, 5)), ValueError, r"position_ids.*\[2, 4\]"),
    BadCall("ids with batched tables", v2, lambda m: _zeros(m, _P, _P, _P, (2, 4)), ValueError, "cos must have shape"),
    BadCall("offset", v1, lambda m: (*_zeros(m, (4, 2, 8), (4, 1, 8), (4, 1, 8)), 1), ValueError, "offset 1, cos"),
    BadCall("negative offset", v1, lambda m: (*_zeros(m, _P, _TABLE, _TABLE), -1), ValueError, "offset must be"),
    BadCall("short cache", v3, lambda m: _zeros(m, (4, 2, 3, 8), (3, 4, 2)), ValueError, "rope_cache must have"),
    BadCall("wide cache", v3, lambda m: _zeros(m, (4, 2, 3, 8), (4, 5, 2)), ValueError, "p must have at least 10"),
    BadCall(
        "integer mode", apply_rotary_pos_emb, lambda m: (*_zeros(m, _P, _TABLE, _TABLE), None, 0, 1), TypeError, "mode"
    ),
    BadCall("no tables", apply_rotary_pos_emb, lambda m: _zeros(m, _P), TypeError, "got 1 arguments"),
]


def _as_in_transformers(p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None) -> Tensor:
    """Every step in p's own dtype, which is quicker than the reference."""
    if ids is not None:
        cos, sin = cos[0, 0][ids][:, None], sin[0, 0][ids][:, None]
    first, second = p.chunk(2, -1)
    return p * cos + torch.cat((-second, first), -1) * sin


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"eager": _as_in_transformers, "torch.compile": compiled(_as_in_transformers)}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 8 if device.type == "cuda" else 1
    models = ("SmolLM2", 9, 64, False), ("Llama-3-8B", 32, 128, False), ("Qwen2-7B", 28, 128, True)
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, heads, width, indexed in models:
            case = llama_sample((batch, 2048, heads, width), dtype, indexed, name)
            moved = 2 * batch * 2048 * (heads + 1) * width * dtype.itemsize
            benchmarks.append(Benchmark("RoPE forward", replace(case, gradients=()), _peers, moved))
            benchmarks.append(Benchmark("RoPE backward", case, _peers, moved))
    return benchmarks


def _with_shape(x: Tensor) -> None:
    if x.dim() != 4:
        raise ValueError("it takes batch, heads, tokens and channels")
    both_passes(
        rotate_op, (x, x.new_empty(x.shape[2:]), x.new_empty(x.shape[2:]), None, "halves", False, x.dtype), (0,)
    )


CASES = Cases("rope", SAMPLES, BAD_CALLS, _benchmarks, with_shape=_with_shape)
