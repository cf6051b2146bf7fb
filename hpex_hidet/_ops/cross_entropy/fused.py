"""A language model's loss, as `patch` needs it: in float32, whatever the model's dtype."""

from torch import Tensor

from hpex_hidet._ops.cross_entropy import forms, head, rows
from hpex_hidet._ops.cross_entropy.arguments import wide


def linear_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    ignore_index: int,
    reduction: str,
    scale: float = 1.0,
    softcap: float | None = None,
    fastest: bool = False,
) -> Tensor:
    """Of the logits `(x @ weight.T + bias) * scale`, capped. With `fastest`, torch does the products where it wins."""
    settings, dtype = (
        forms.settings_from(ignore_index, reduction, 0.0, scale, softcap),
        forms.product_dtype(x, weight, bias),
    )
    return head.loss_op(x, weight, bias, target, None, *settings, dtype, None, fastest)


def logits_loss(logits: Tensor, target: Tensor, *, ignore_index: int, reduction: str) -> Tensor:
    """The classes are on the last axis. The logits are read in place, and their gradient has their dtype."""
    settings = forms.settings_from(ignore_index, reduction, 0.0, 1.0, None)
    return rows.forward_op(logits, target, None, *settings, wide(logits.dtype))[0]
