from typing import Any

from torch import Tensor

from hpex_hidet._ops.ctc.loss import Ctc, Lengths, op_arguments

__all__ = ["CTCLoss"]


class CTCLoss(Ctc):
    """`CTCLoss.apply(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean",
    zero_infinity=False)` is `functional.ctc_loss`."""

    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Tensor:
        arguments = op_arguments(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
        return Ctc.forward(ctx, *arguments)
