from typing import Any

from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.attention import call, spans

__all__ = [
    "FusedSDPA",
    "gqa_input_reshape_bwd",
    "gqa_input_reshape_fwd",
    "gqa_output_reshape",
    "is_gqa",
    "sdpa_bwd_wrapper",
    "sdpa_fwd_wrapper",
]


class FusedSDPA(call.Attention):
    """`FusedSDPA.apply(q, k, v, ...)` is `dropout(softmax(scale * q @ k.mT + attn_mask)) @ v`.

    At rank 4, k and v may have fewer heads than q: query head h then uses head `h // (q_heads // k_heads)`.
    `valid_seq_len` gives each sequence's number of real tokens; the padding is not seen, and its own rows are zeros.

    The result is `out`, or a tuple of `out`, the probabilities before dropout if asked for, and dropout's int8 mask
    if asked for. Gradients flow from `out` to q, k, v and an additive mask.

    The softmax is always exact and backward always recomputes, so `softmax_mode` and `recompute_mode` change nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool | None = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,
        seq_padding_type: str = "left",
        return_dropout_mask: bool = False,
        return_attn_probs: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        call.check_tensors(q, k, v, attn_mask)
        attn_mask, visible = spans.of_gaudi_call(q, k, attn_mask, valid_seq_len, seq_padding_type)
        prepared = call.prepare(q, k, v, attn_mask, visible, bool(is_causal), scale, dropout_p, q.dim() == 4)
        trains = any(ctx.needs_input_grad)
        out = call.saved_for_backward(ctx, prepared, q, k, v, attn_mask)[0] if trains else prepared.output()

        extras = [prepared.probabilities()] if return_attn_probs else []
        if return_dropout_mask:
            extras.append(prepared.dropout_mask())
        if not extras:
            return out
        ctx.mark_non_differentiable(*extras)
        ctx.set_materialize_grads(False)  # or backward would be handed zeros of their size
        return out, *extras


sdpa_fwd_wrapper, sdpa_bwd_wrapper = FusedSDPA.forward, FusedSDPA.backward
"""The two halves, for a Function of your own whose first arguments are q, k and v. A mask that is to get a
gradient is the next argument that requires one."""


def _check_rank(rank: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checks.is_tensor(name, tensor)
        if tensor.dim() != rank:
            raise ValueError(f"{name} must have {rank} axes, got shape {list(tensor.shape)}")


def is_gqa(q: Tensor, k: Tensor) -> bool:
    """Whether heads of q share those of k in a way that broadcasting cannot express."""
    checks.is_tensor("q", q)
    checks.is_tensor("k", k)
    return q.dim() == k.dim() == 4 and k.shape[1] not in (1, q.shape[1])


def gqa_input_reshape_fwd(
    q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Views of rank 5, `[batch, heads of k, group, tokens, channels]`, in which grouped heads do broadcast."""
    _check_rank(4, q=q, k=k, v=v)
    heads, kv_heads = q.shape[1], k.shape[1]
    if not kv_heads or heads % kv_heads:
        raise RuntimeError(f"q must have a multiple of k's {kv_heads} heads, got {heads}")
    if attention_mask is not None:
        checks.is_tensor("attention_mask", attention_mask)
        checks.broadcasts_to("attention_mask", attention_mask.shape, (*q.shape[:3], k.shape[2]))
        mask = attention_mask[(None,) * (4 - attention_mask.dim())]
        attention_mask = mask.unsqueeze(2) if mask.shape[1] == 1 else mask.unflatten(1, (kv_heads, -1))
    return q.unflatten(1, (kv_heads, heads // kv_heads)), k.unsqueeze(2), v.unsqueeze(2), attention_mask


def gqa_input_reshape_bwd(q: Tensor, v: Tensor, grad: Tensor) -> Tensor:
    """The output's gradient at rank 5, given the q and v that `gqa_input_reshape_fwd` returned."""
    _check_rank(5, q=q, v=v)
    checks.is_tensor("grad", grad)
    checks.has_shape("grad", grad, (q.shape[0], q.shape[1] * q.shape[2], q.shape[3], v.shape[4]))
    return grad.unflatten(1, q.shape[1:3])


def gqa_output_reshape(tensor: Tensor) -> Tensor:
    """Back from rank 5 to rank 4."""
    _check_rank(5, tensor=tensor)
    return tensor.flatten(1, 2)
