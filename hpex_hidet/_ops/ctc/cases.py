import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._ops._core.reference import widened
from hpex_hidet.kernels import CTCLoss

fp32, bf16, fp16 = DTYPES

# Torch sums float32 logarithms, and so errs by about this share of a gradient after a thousand frames.
_TORCHS_DRIFT = 5e-3


class Shape(NamedTuple):
    frames: int
    batch: int
    classes: int
    labels: int


def plain(log_probs: Tensor, *others: Any) -> Tensor:
    """Torch has no 16-bit kernels, and gives a class at -inf a NaN gradient even in a sequence with an alignment."""
    logs = widened(log_probs)
    if logs.requires_grad and (is_masked := logs.isneginf()).any():
        targets, frames, labels, blank = others[:4]
        has_alignment = torch.nn.functional.ctc_loss(logs.detach(), targets, frames, labels, blank, "none").isfinite()
        logs = logs.masked_fill(is_masked & has_alignment[..., None], -math.inf)
    return torch.nn.functional.ctc_loss(logs, *others).to(log_probs.dtype)


def operands(make: Inputs, shape: Shape, dtype: torch.dtype = fp32, blank: int = 0) -> list[Tensor]:
    """As a model gives them: transposed, padded with -100, and ragged after the first sequence."""
    frames, batch, classes, labels = shape
    log_probs = make.normal(batch, frames, classes, scale=2).log_softmax(-1).to(dtype).transpose(0, 1)
    input_lengths = frames - make.integers(batch, below=frames // 4 + 1)
    target_lengths = labels - make.integers(batch, below=labels // 2 + 1)
    input_lengths[:1], target_lengths[:1] = frames, labels
    targets = (blank + 1 + make.integers(batch, labels, below=classes - 1)) % classes
    targets[torch.arange(labels, device=make.device) >= target_lengths[:, None]] = -100
    return [log_probs, targets, input_lengths, target_lengths]


def sample(
    shape: Shape,
    dtype: torch.dtype = fp32,
    reduction: str = "mean",
    name: str = "",
    blank: int = 0,
    zero_infinity: bool = False,
    change: Callable[..., Any] = lambda *tensors: tensors,
    function: Callable[..., Tensor] = CTCLoss.apply,
) -> Sample:
    label = f"{name} {list(shape[:3])}, {shape.labels} labels, {SHORT_NAMES[dtype]}, {reduction}".strip()

    def arguments(make: Inputs) -> tuple[Any, ...]:
        return *change(*operands(make, shape, dtype, blank)), blank, reduction, zero_infinity

    return Sample(label, function, plain, arguments, gradients=(0,))


def concatenated(log_probs: Tensor, targets: Tensor, *lengths: Tensor) -> tuple[Tensor, ...]:
    return log_probs, targets[targets >= 0], *lengths


def _in_int32(log_probs: Tensor, *integers: Tensor) -> tuple[Tensor, ...]:
    return concatenated(log_probs.contiguous(), *(tensor.int() for tensor in integers))


def _listed(log_probs: Tensor, targets: Tensor, *lengths: Tensor) -> tuple[Any, ...]:
    return log_probs, targets, *(tensor.tolist() for tensor in lengths)


def _unbatched(log_probs: Tensor, *integers: Tensor) -> tuple[Tensor, ...]:
    return log_probs[:, 0], *(tensor[0] for tensor in integers)


def _extremes(log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    labels[0], frames[1], labels[2], frames[2] = 0, 0, 0, 0
    targets[3], labels[3], frames[3] = 5, 6, 11  # equal labels need blanks between them, so there is one alignment
    targets[4], labels[4], frames[4] = 5, 6, 10
    frames[5] = 2
    log_probs[3, 6], log_probs[::2, 7, targets[7, 0]] = -math.inf, -math.inf
    return log_probs, targets, frames, labels


_SMALL = Shape(30, 5, 32, 9)

SAMPLES = [
    sample(Shape(7, 2, 8, 3)),
    sample(_SMALL, reduction="none"),
    sample(_SMALL, reduction="sum", blank=31, name="last blank"),
    sample(_SMALL, reduction="none", name="concatenated int32", blank=7, change=_in_int32),
    sample(_SMALL, name="listed lengths", change=_listed, function=functional.ctc_loss),
    sample(_SMALL, reduction="none", name="unbatched", change=_unbatched),
    sample(_SMALL, reduction="none", name="unbatched function", change=_unbatched, function=functional.ctc_loss),
    sample(Shape(16, 9, 8, 6), reduction="none", name="empty and impossible", change=_extremes),
    sample(Shape(16, 9, 8, 6), name="zero_infinity", zero_infinity=True, change=_extremes),
    sample(Shape(6, 150, 4, 2), name="many sequences", change=concatenated),
    sample(Shape(24, 2, 2100, 16), reduction="sum", name="many classes", blank=1500),
    sample(Shape(170, 2, 29, 70), bf16, "none"),
    sample(_SMALL, fp16),
]


def _bad(label: str, position: int, change: Callable[[Any], Any], error: type[Exception], message: str) -> BadCall:
    def arguments(make: Inputs) -> list[Any]:
        values: list[Any] = [*operands(make, _SMALL), 0, "mean"]
        values[position] = change(values[position])
        return values

    return BadCall(label, CTCLoss.apply, arguments, error, message)


BAD_CALLS = [
    _bad("integer log_probs", 0, Tensor.long, TypeError, "log_probs must have dtype.*int64"),
    _bad("rank", 0, Tensor.flatten, ValueError, r"log_probs must have shape \[T, N, C\] or \[T, C\], got \[4800\]"),
    _bad("listed targets", 1, Tensor.tolist, TypeError, "targets must be a tensor, got list"),
    _bad("float targets", 1, Tensor.float, TypeError, "targets must have dtype.*float32"),
    _bad("targets' batch", 1, lambda t: t[1:], ValueError, r"targets must have shape \[5, S\].*got \[4, 9\]"),
    _bad("lengths' batch", 2, lambda t: t[1:], ValueError, r"input_lengths must have shape \[5\], got \[4\]"),
    _bad("float lengths", 3, Tensor.float, TypeError, "target_lengths must have dtype.*float32"),
    _bad("listed floats", 3, lambda t: [1.5] * 5, TypeError, "target_lengths must be a tensor or a sequence of int"),
    _bad("blank", 4, lambda _: 32, IndexError, "blank must be a class, from 0 to 31, got 32"),
    _bad("blank's type", 4, lambda _: None, TypeError, "blank must be an integer, got NoneType"),
    _bad("reduction", 5, lambda _: "max", ValueError, "reduction must be 'none', 'mean' or 'sum', got 'max'"),
]

_SHAPES = {
    "wav2vec2": Shape(500, 16, 32, 150),
    "wav2vec2, one clip": Shape(500, 1, 32, 150),
    "BPE 1,024": Shape(400, 16, 1024, 60),
    "BPE 5,000": Shape(250, 8, 5000, 40),
    "BPE 5,000, one clip": Shape(250, 1, 5000, 40),
    "OCR": Shape(26, 64, 37, 10),
    "OCR, one word": Shape(26, 1, 37, 10),
}


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"F.ctc_loss": torch.nn.functional.ctc_loss}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    """Forward waits on each frame in turn, and reads few of the classes, so no copy measures its limit."""
    benchmarks = []
    for name, shape in _SHAPES.items():
        case = sample(shape, name=name, function=functional.ctc_loss)
        moved = 2 * math.prod(shape[:3]) * fp32.itemsize
        benchmarks.append(Benchmark("CTC forward", replace(case, gradients=()), _peers))
        benchmarks.append(Benchmark("CTC backward", replace(case, slack=_TORCHS_DRIFT), _peers, moved))
    return benchmarks


CASES = Cases("ctc_loss", SAMPLES, BAD_CALLS, _benchmarks)
