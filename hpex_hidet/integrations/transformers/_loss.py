"""Models that compute a loss from their head's logits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hpex_hidet._ops._core import capture
from hpex_hidet._ops._core.staggering import staggered
from hpex_hidet._ops.cross_entropy.fused import logits_loss
from hpex_hidet.integrations.transformers import _logits, _probing
from hpex_hidet.integrations.transformers._modules import Finding, Replacement, is_plain, posing_as


def _next_token_loss(
    summed: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if num_items_in_batch is None:
        return summed(rows, targets, ignore_index=ignore_index, reduction="mean")
    count = num_items_in_batch.to(logits.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    return summed(rows, targets, ignore_index=ignore_index, reduction="sum") / count


def _loss_of_logits(logits: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Logits that are still to be computed turn transformers' own function into the fused loss."""
    if not is_plain(logits):
        return ForCausalLMLoss(logits, *arguments, **keywords)
    return _next_token_loss(logits_loss, logits, *arguments, **keywords)


@functools.cache
def _is_transformers_loss_ours() -> bool:
    with _probing.undisturbed():
        logits, labels = _probing.numbers(2, 4, 8), torch.tensor([[1, 2, -100, 7], [0, 3, 3, 5]], device="cpu")
        return all(
            _probing.agree(
                _probing.outcome(functools.partial(ForCausalLMLoss, **options), logits, labels, 8),
                _next_token_loss(nn.functional.cross_entropy, logits, labels, 8, **options),
            )
            for options in ({}, {"num_items_in_batch": 9}, {"shift_labels": labels})
        )


def _head_of(model: Any) -> nn.Module | None:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def _may_be_sharded(model: nn.Module) -> bool:
    """FSDP and DeepSpeed free weights from hooks, or from a wrapper that leaves marks."""
    return bool(model._forward_hooks) or getattr(model, "_is_fsdp_managed_module", False)


@functools.cache
def _replacement(stock: Any) -> Replacement:
    position = list(inspect.signature(stock.forward).parameters).index("labels") - 1

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        labels = arguments[position] if position < len(arguments) else keywords.get("labels")
        if torch.compiler.is_compiling() or (labels is None and not torch.is_grad_enabled()):
            return stock.forward(self, *arguments, **keywords)
        with (
            _logits.awaited_from(None if labels is None else _head_of(self), _may_be_sharded(self)),
            staggered(torch.is_grad_enabled() and not capture.is_under_way()),
        ):
            return stock.forward(self, *arguments, **keywords)

    posing_as(stock.forward, forward)
    if not _is_transformers_loss_ours():
        return Replacement("loss", {"forward": forward})

    stocks_choice = stock.loss_function.fget

    def loss_function(self: Any) -> Any:
        return _loss_of_logits if (own := stocks_choice(self)) is ForCausalLMLoss else own

    return Replacement("loss", {"forward": forward, "loss_function": stock.loss_function.getter(loss_function)})


def examine(module: nn.Module) -> Finding:
    if not isinstance(module, PreTrainedModel) or "labels" not in inspect.signature(type(module).forward).parameters:
        return None
    stock: Any = type(module)
    return _replacement(stock) if _head_of(module) is not None else None
