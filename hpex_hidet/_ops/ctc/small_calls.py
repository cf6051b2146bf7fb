"""CTC's small calls. The number of labels chooses the program, and the frames leave room for any of them to repeat."""

import torch

from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.ctc.validation import sizes_of

_MOST_LABELS = 272  # the widest program takes any number past 256


def _small_call(call: Named, make: Maker) -> Named:
    log_probs, targets = call["log_probs"], call["targets"]
    frames, batch, classes = sizes_of(log_probs)
    labels = max(min(targets.shape[-1] // (batch if targets.dim() == 1 else 1), frames, _MOST_LABELS), 23)
    frames, batch, classes = 2 * labels + 9, 3 if log_probs.dim() == 3 else 1, 32 + classes % 16
    shape = (frames, batch, classes) if log_probs.dim() == 3 else (frames, classes)
    shorter = torch.arange(batch) * (targets.dim() == 2)
    small = {
        "log_probs": make.tensor(log_probs, shape, lambda shape: make.normal(shape).log_softmax(-1)),
        "targets": make.integers(1, classes)((batch, labels) if targets.dim() == 2 else (batch * labels,)),
        "input_lengths": frames - 3 * torch.arange(batch),
        "target_lengths": labels - 5 * shorter,
        "blank": 0,
    }
    if "grad" in call:
        small["grad"] = make.tensor(call["grad"], [batch] * call["grad"].dim(), make.between(1, 2))
    return small


CTC = Family("ctc_loss", _small_call)
