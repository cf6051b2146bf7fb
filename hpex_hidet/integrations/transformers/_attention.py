"""`attn_implementation="hpex_hidet"`: the function that makes a model's mask, and the one that attends with it.

The two follow the contract of transformers' "sdpa". Padding, windows, packing and a cache's offset all arrive in a
boolean mask. The mask is None only where nothing is hidden, or where a top-left causal triangle says it all.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from hpex_hidet._ops.attention import call

NAME = "hpex_hidet"

# Models pass these to every implementation, and one that ignored them would compute something else in silence.
_NOT_COMPUTED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "head_mask": "head masks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "output_attentions": "attention weights",
}


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)  # without it, transformers drops the padding mask


def make_mask(*arguments: Any, config: Any = None, **options: Any) -> Tensor | None:
    if _needs_eager_masks(type(config)):
        raise NotImplementedError(
            f'hpex_hidet\'s attention serves models that support "sdpa", and {config.model_type} does not; '
            'use attn_implementation="eager"'
        )
    return sdpa_mask(*arguments, config=config, **options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_eager_masks(config_class: type) -> bool:
    """Transformers lets any model ask for us, even one whose own code takes a missing mask to mean "not causal"."""
    return _lacks_sdpa(config_class)


@functools.cache
def _lacks_sdpa(config_class: type) -> bool:
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config_class]
    return bool(models) and not any(model._supports_sdpa for model in models)


def _descendants(base: type) -> Iterator[Any]:
    child: type
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, channels]`, and returns `[batch, tokens, heads, channels]` and no weights."""
    _refuse_what_is_not_computed(dropout, options)
    mask, causal = attention_mask, False
    if mask is None and query.shape[2] > 1:  # a lone query is the newest token, which sees every key
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if cu_seq_lens_q is not None:
        mask = _restricted(mask, _same_sequence(cu_seq_lens_q, query, key))
    if position_bias is not None:
        mask = _biased(mask, position_bias)
    out = call.attend(query, key, value, mask, None, causal, scaling, 0.0, True)
    return out.transpose(1, 2).contiguous(), None  # no copy: the result is laid out as the query's projection was


def _refuse_what_is_not_computed(dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(
            f"hpex_hidet's attention has no dropout yet, got {dropout}; "
            'call model.eval(), or model.set_attn_implementation("sdpa")'
        )
    for name, value in options.items():
        if name in _NOT_COMPUTED and value is not None and value is not False:
            raise NotImplementedError(
                f"hpex_hidet's attention does not compute {_NOT_COMPUTED[name]} ({name}); "
                'use model.set_attn_implementation("eager")'
            )


def _same_sequence(boundaries: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """`[tokens, tokens]`, true where both tokens lie between the same two boundaries of a packed row."""
    batch, _, tokens, _ = query.shape
    if batch != 1 or key.shape[2] != tokens:
        raise NotImplementedError(
            "hpex_hidet's attention takes cu_seq_lens_q for one packed row with no earlier keys, "
            f"got {batch} rows of {tokens} queries and {key.shape[2]} keys"
        )
    sequence = torch.bucketize(torch.arange(tokens, device=query.device), boundaries.to(query.device), right=True)
    return sequence[:, None] == sequence


def _restricted(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype is torch.bool else mask.where(visible, -torch.inf)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype is torch.bool else bias + mask
