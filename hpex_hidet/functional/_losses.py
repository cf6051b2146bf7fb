"""The losses."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn._reduction import legacy_get_string

from hpex_hidet._ops.cross_entropy import forms as _forms
from hpex_hidet._ops.ctc import loss as _ctc

__all__ = ["cross_entropy", "ctc_loss", "linear_cross_entropy"]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
) -> Tensor:
    """The cross entropy of logits `[C]`, `[N, C]` or `[N, C, ...]` with a `target` of labels or of probabilities.

    With `softcap`, each logit `z` becomes `softcap * tanh(z / softcap)`. Labels that are on a GPU are not checked:
    a bad one makes its row's loss NaN.
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    settings = _forms.settings_from(ignore_index, reduction, label_smoothing, 1.0, softcap)
    return _forms.cross_entropy(input, target, weight, settings)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`, whose logits are made a chunk of rows at a time.

    Of torch's `LinearCrossEntropyOptions`, only `batch_chunk_size` has a meaning here.
    """
    if ignore_index is None:
        ignore_index = -100
    elif isinstance(target, Tensor) and target.is_floating_point():
        raise ValueError(f"ignore_index has no meaning when target has probabilities, got {ignore_index}")
    settings = _forms.settings_from(ignore_index, reduction, label_smoothing, 1.0, softcap)
    return _forms.linear_cross_entropy(input, linear_weight, linear_bias, target, weight, settings, options)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The connectionist temporal classification loss of `log_probs`, which is `[T, N, C]` or `[T, C]`.

    `targets` is padded, `[N, S]`, or concatenated. As in torch, the gradient is right for log-probabilities that come
    from a log-softmax. Lengths and labels that are on a GPU are not checked: a bad one makes its sequence's loss NaN.
    """
    arguments = _ctc.op_arguments(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
    return _ctc.forward_op(*arguments)
