"""Rotary position embedding: `p * cos + R(p) * sin`, where R turns each pair of channels (a, b) into (-b, a).

Gradients flow to `p` and to the tables.
"""

import enum
from typing import Any

from torch import Tensor

from hpex_hidet._ops._core.autograd import first_derivative, gradients_for
from hpex_hidet._ops.rope import Rope, gradients, rotate_op
from hpex_hidet._ops.rope import call as rope_call

__all__ = [
    "RotaryPosEmbeddingHelperV1",
    "RotaryPosEmbeddingHelperV2",
    "RotaryPosEmbeddingHelperV3",
    "RotaryPosEmbeddingMode",
    "apply_rotary_pos_emb",
    "apply_rotary_pos_emb_bwd",
]


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    """Channel i turns with channel i + D/2, as in Llama and GPT-NeoX."""
    PAIRWISE = 1
    """Channel 2i turns with channel 2i + 1, as in GPT-J."""


def _operands(
    p: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
) -> rope_call.Operands:
    if not isinstance(mode, RotaryPosEmbeddingMode):
        raise TypeError(f"mode must be a RotaryPosEmbeddingMode, got {mode!r}")
    if mode is RotaryPosEmbeddingMode.PAIRWISE:
        return rope_call.from_tables(p, cos, sin, position_ids, 0, "neighbours", "nothing")
    return rope_call.from_tables(p, cos, sin, position_ids, offset, "halves", "channels")


def apply_rotary_pos_emb(p: Tensor, *args: Any) -> Tensor:
    """Takes `(p, cos, sin[, position_ids[, offset[, mode]]])`, or `(p, rope_cache)` as V3 does.

    `cos` and `sin` are as wide as `p` and broadcast against it. If any of the three is float32, so is the result;
    otherwise it has the dtype of `p`. See V2 for `position_ids`, and V1 for `offset`, which as on Gaudi is an
    argument of BLOCKWISE alone.
    """
    if not 1 <= len(args) <= 5:
        raise TypeError(
            "apply_rotary_pos_emb takes (p, rope_cache) or (p, cos, sin[, position_ids[, offset[, mode]]]), "
            f"got {len(args) + 1} arguments"
        )
    return rotate_op(p, *(rope_call.from_cache(p, *args) if len(args) == 1 else _operands(p, *args)))


def apply_rotary_pos_emb_bwd(
    p_grad_in: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
) -> Tensor:
    """The gradient of `p`, from the gradient of `apply_rotary_pos_emb`'s result."""
    *operands, _, dtype = _operands(p_grad_in, cos, sin, position_ids, offset, mode)
    result: Tensor = first_derivative(rotate_op, p_grad_in, *operands, True, dtype)
    return result


class RotaryPosEmbeddingHelperV1(Rope):
    """`apply(p, cos, sin, offset)`: BLOCKWISE, for `p` of shape `[S, B, H, D]` or `[S, N, D]`.

    Tables at least `offset + D` wide give channels `offset` to `offset + D`, as on Gaudi. Tables of width `D` give
    rows `offset` to `offset + S`, as in GPT-NeoX.
    """

    @staticmethod
    def forward(ctx: Any, p: Tensor, cos: Tensor, sin: Tensor, offset: int) -> Tensor:
        operands = rope_call.from_tables(p, cos, sin, None, offset, "halves", "rows or channels")
        ctx.cos_shape, ctx.sin_shape, ctx.offset = cos.shape, sin.shape, offset
        return Rope.forward(ctx, p, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dp, dcos, dsin = gradients(ctx, grad)
        dcos = rope_call.around_window(dcos, ctx.cos_shape, ctx.offset)
        return gradients_for(ctx, dp, dcos, rope_call.around_window(dsin, ctx.sin_shape, ctx.offset))


class RotaryPosEmbeddingHelperV2(Rope):
    """`apply(p, cos, sin, position_ids)`: BLOCKWISE, for `p` of shape `[B, H, S, D]`.

    Token (b, s) takes row `position_ids[b, s]` of the `[1, 1, T, D]` tables. With None for the ids, the tables
    broadcast. An id outside the tables raises on the CPU, and on CUDA gives that token NaN.
    """

    @staticmethod
    def forward(ctx: Any, p: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None) -> Tensor:
        operands = rope_call.from_tables(p, cos, sin, position_ids, 0, "halves", "nothing")
        ctx.cos_shape, ctx.sin_shape = cos.shape, sin.shape
        return Rope.forward(ctx, p, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dp, dcos, dsin = gradients(ctx, grad)
        if dcos is None or dsin is None:
            return gradients_for(ctx, dp)
        return gradients_for(ctx, dp, dcos.view(ctx.cos_shape), dsin.view(ctx.sin_shape))


class RotaryPosEmbeddingHelperV3(Rope):
    """`apply(p, rope_cache)`: PAIRWISE, for `p` of shape `[S, B, H, D]`, as in ChatGLM.

    The cache is `[T, r/2, 2]` or `[T, B, r/2, 2]`, with (cos, sin) on its last axis. The first `r` channels turn
    and the rest are copied. The result has the dtype of `p`.
    """

    @staticmethod
    def forward(ctx: Any, p: Tensor, rope_cache: Tensor) -> Tensor:
        operands = rope_call.from_cache(p, rope_cache)
        ctx.cache_shape, ctx.used_shape = rope_cache.shape, (min(len(p), len(rope_cache)), *rope_cache.shape[1:])
        return Rope.forward(ctx, p, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dp, dcache, _ = gradients(ctx, grad)
        if dcache is None:
            return gradients_for(ctx, dp)
        return gradients_for(ctx, dp, rope_call.around_window(dcache.view(ctx.used_shape), ctx.cache_shape, 0))
