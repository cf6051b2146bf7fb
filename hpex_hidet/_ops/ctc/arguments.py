import torch
from torch import Tensor

from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops.ctc.validation import Reduction


class Sequences(Arguments):
    log_probs: Tensor
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor

    @property
    def integers(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.targets, self.input_lengths, self.target_lengths


class Forward(Sequences):
    blank: int
    reduction: Reduction
    zero_infinity: bool
    dtype: torch.dtype


class Backward(Sequences):
    grad: Tensor
    blank: int
    reduction: Reduction
    zero_infinity: bool
