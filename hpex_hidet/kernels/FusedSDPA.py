from typing import Any

from torch import Tensor

from hpex_hidet._ops import checks
from hpex_hidet._ops.attention_call import Attention, refuse_dropout

__all__ = ["FusedSDPA"]


class FusedSDPA(Attention):
    """`FusedSDPA.apply(q, k, v, ...)` is `softmax(scale * q @ k.mT + attn_mask) @ v`.

    At rank 4, k and v may have fewer heads than q: query head h then uses head `h // (q_heads // k_heads)`.
    The softmax is always exact and the scores are never stored, so `softmax_mode` and `recompute_mode` change nothing.
    Backward, dropout, `valid_seq_len` and the two `return_*` flags raise NotImplementedError for now.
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
    ) -> Tensor:
        checks.is_tensor("q", q)
        refuse_dropout(dropout_p)
        if valid_seq_len is not None:
            raise NotImplementedError("valid_seq_len is not supported yet: pass None, and the padding in attn_mask")
        if return_dropout_mask or return_attn_probs:
            raise NotImplementedError("return_dropout_mask and return_attn_probs are not supported yet: pass False")
        return Attention.forward(ctx, q, k, v, attn_mask, bool(is_causal), scale, q.dim() == 4)
