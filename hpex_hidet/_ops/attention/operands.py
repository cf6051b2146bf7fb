"""The arguments of attention's ops: checking them, and describing them to the kernels.

The query, key and value are `[batch, heads, tokens, channels]`.
Query head h uses head `h // group` of the keys and values.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from _hpex_kernels.attention.problem import MAX_HEAD, AnyDtype, Problem, Sizes
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import DTYPE_NAMES, NAMES
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops.attention import dropout
from hpex_hidet._runtime.device import Device

_MASK_NAMES: dict[torch.dtype, Any] = {torch.bool: "bool", **DTYPE_NAMES}


class Scaling(NamedTuple):
    """What the FP8 ops add to a launch: the problem's `scaled_to`, and its further pointers and scalars."""

    dtype: AnyDtype | None
    tensors: Sequence[Tensor | None]
    numbers: Sequence[float]

    @property
    def amaxes(self) -> Tensor | None:
        """They start as zeros."""
        return self.tensors[-1] if self.tensors else None


UNSCALED = Scaling(None, (), ())


class Operands(Arguments):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    spans: Tensor | None
    seed: Tensor | None

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.query, self.key, self.value, self.attn_mask, self.spans, self.seed

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.key.shape[2]

    @property
    def sizes(self) -> Sizes:
        (batch, heads, queries, _), (_, kv_heads, keys, _) = self.query.shape, self.key.shape
        return Sizes(batch, kv_heads, heads // kv_heads, queries, keys)

    def check(self, causal: bool, dtypes: tuple[torch.dtype, ...] = checks.FLOATS) -> None:
        q, k, v, mask, spans, seed = self.tensors
        checks.has_dtype("query", q, dtypes)
        (batch, heads, queries, head), (kv_heads, keys) = q.shape, k.shape[1:3]
        for name, tensor, channels in (("key", k, head), ("value", v, v.shape[3])):
            _check_beside(name, tensor, q, (q.dtype,))
            checks.has_shape(name, tensor, (batch, kv_heads, keys, channels))
            if channels > MAX_HEAD:
                raise ValueError(f"{name} may have at most {MAX_HEAD} channels a head, got {channels}")
        if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
            raise RuntimeError(f"query must have a multiple of key's {kv_heads} heads, got {heads}")
        if mask is not None:
            _check_beside("attn_mask", mask, q, (torch.bool, *checks.FLOATS))
            checks.broadcasts_to("attn_mask", mask.shape, (batch, heads, queries, keys))
        if spans is not None:
            assert not causal, "spans include causality"
            _check_beside("spans", spans, q, (torch.int32,))
            checks.broadcasts_to("spans", spans.shape, (batch, heads, queries, 2))
        if seed is not None:
            _check_beside("seed", seed, q, (torch.int64,))
            checks.has_shape("seed", seed, (1,))

    def readable(self) -> Self:
        """Copies whatever the kernels cannot read in place."""
        q, k, v, mask, spans, _ = self.tensors
        if q.shape[3] == 0:  # every score is 0
            q, k = q.new_zeros((*q.shape[:3], 1)), k.new_zeros((*k.shape[:3], 1))
        checks.fits_kernels("query", q)
        checks.fits_kernels("key", k)
        q, k, v = layout.with_dense_rows(q), layout.with_dense_rows(k), layout.with_dense_rows(v)
        mask, spans = _with_dense_axis(mask, k.shape[2]), _with_dense_axis(spans, 2)
        return self.replace(query=q, key=k, value=v, attn_mask=mask, spans=spans)


class Forward(Operands):
    causal: bool
    scale: float
    dropout_p: float
    sinks: ClassVar[None] = None
    softcap: ClassVar[None] = None


class Backward(Operands):
    output: Tensor
    statistics: Tensor
    grad: Tensor
    causal: bool
    scale: float
    dropout_p: float
    keeps_scores: bool
    sinks: ClassVar[None] = None
    softcap: ClassVar[None] = None


class Extended(Operands):
    """With sinks, a soft cap, or both. Such calls have ops of their own, so that the others need not carry them."""

    sinks: Tensor | None

    def check(self, causal: bool, dtypes: tuple[torch.dtype, ...] = checks.FLOATS) -> None:
        super().check(causal, dtypes)
        if self.sinks is not None:
            _check_beside("sinks", self.sinks, self.query, (torch.promote_types(self.query.dtype, torch.float32),))
            checks.has_shape("sinks", self.sinks, (self.query.shape[1],))

    def readable(self) -> Self:
        return super().readable().replace(sinks=None if self.sinks is None else self.sinks.contiguous())


class ExtendedForward(Extended):
    causal: bool
    scale: float
    dropout_p: float
    softcap: float | None


class ExtendedBackward(Extended):
    output: Tensor
    statistics: Tensor
    grad: Tensor
    causal: bool
    scale: float
    dropout_p: float
    softcap: float | None
    keeps_scores: bool


AnyForward = Forward | ExtendedForward
AnyBackward = Backward | ExtendedBackward


def problem_of(call: AnyForward | AnyBackward, device: Device, causal: bool, *others: Tensor) -> Problem:
    q, k, v, mask, spans, seed = call.tensors
    mask_name, aligned = None if mask is None else _MASK_NAMES[mask.dtype], layout.aligned(device, q, k, v, *others)
    problem = Problem(NAMES[q.dtype], q.shape[3], v.shape[3], mask_name, causal, aligned, 0, spans is not None)
    return problem._replace(dropout=seed is not None, capped=call.softcap is not None, sinks=call.sinks is not None)


def parameters(call: AnyForward | AnyBackward, scaling: Scaling, **matrices: Tensor) -> tuple[Named, Named]:
    """The tensors and the scalars that every kernel takes, with any further matrices and their strides."""
    tensors = {"q": call.query, "k": call.key, "v": call.value, "mask": call.attn_mask, **matrices}
    scalars = {f"{name}_strides": strides(tensor) for name, tensor in tensors.items()} | call.sizes._asdict()
    scalars |= dict(span_strides=strides(call.spans), scale=call.scale, scale_numbers=scaling.numbers)
    scalars |= dict(
        threshold=dropout.threshold(call.dropout_p), boost=dropout.boost(call.dropout_p), softcap=call.softcap
    )
    return tensors | dict(spans=call.spans, seed=call.seed, sinks=call.sinks, scale_pointers=scaling.tensors), scalars


def _check_beside(name: str, tensor: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    checks.has_dtype(name, tensor, dtypes)
    checks.is_beside(name, tensor, q)


def _with_dense_axis(tensor: Tensor | None, size: int) -> Tensor | None:
    """The last axis gets `size` neighbouring elements, and the others still broadcast."""
    if tensor is None or size == 1 or (tensor.dim() and tensor.shape[-1] == size and tensor.stride(-1) == 1):
        return tensor
    unexpanded = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return unexpanded.expand(*unexpanded.shape[:-1], size).contiguous()


def strides(tensor: Tensor | None) -> list[int]:
    """Three. They are 0 where it broadcasts, and where a lone item's stride could be anything."""
    axes = () if tensor is None else zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [0, 0, 0, *[stride if size > 1 else 0 for size, stride in axes]][-3:]


def empty_like_heads(tensor: Tensor, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    """Models transpose heads and tokens on the way in and back on the way out, which this order makes free."""
    batch, heads, tokens, _ = tensor.shape
    if tensor.stride(1) < tensor.stride(2):
        steps = tokens * heads * channels, channels, heads * channels, 1
        return tensor.new_empty_strided((batch, heads, tokens, channels), steps, dtype=dtype)
    return tensor.new_empty((batch, heads, tokens, channels), dtype=dtype)
