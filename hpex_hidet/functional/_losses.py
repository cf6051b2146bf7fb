"""The losses."""

from collections.abc import Sequence

from torch import Tensor

from hpex_hidet._ops.ctc import loss as _ctc

__all__ = ["ctc_loss"]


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
