import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def forward(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    dtype: torch.dtype,
) -> Tensor:
    lengths = input_lengths.tolist(), target_lengths.tolist()
    labels = targets.to(log_probs.device, torch.int64)
    return torch.ctc_loss(widened(log_probs), labels, *lengths, blank, _REDUCTIONS[reduction], zero_infinity).to(dtype)


def backward(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    grad: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    """By torch's own two ops, as autograd is off inside an op."""
    logs = widened(log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1))
    lengths = input_lengths.tolist(), target_lengths.tolist()
    labels, weights = targets.to(logs.device, torch.int64), grad.to(logs.dtype).expand(logs.shape[1])
    if reduction == "mean":
        weights = weights / (target_lengths.to(logs.device).clamp(min=1) * len(weights))
    saved = torch.ops.aten._ctc_loss(logs, labels, *lengths, blank, zero_infinity)
    dx = torch.ops.aten._ctc_loss_backward(weights.contiguous(), logs, labels, *lengths, *saved, blank, zero_infinity)
    dx.masked_fill_(logs.isneginf() & saved[0].isfinite()[:, None], 0)  # where torch leaves NaN
    return dx.view(log_probs.shape).to(log_probs.dtype)
