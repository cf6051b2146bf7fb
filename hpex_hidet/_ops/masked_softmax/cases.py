import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.masked_softmax.reference import hidden_columns
from hpex_hidet.kernels.Softmax import RaggedSoftmax, triu_masked_softmax

fp32, bf16, fp16 = DTYPES
_SCALE = 0.125


def ours(
    x: Tensor, scale: float, mask: Tensor | None, causal: bool, starts: Tensor | None, ends: Tensor | None
) -> Tensor:
    return functional.masked_softmax(x, scale=scale, mask=mask, is_causal=causal, starts=starts, ends=ends)


def plain(
    x: Tensor, scale: float, mask: Tensor | None, causal: bool, starts: Tensor | None, ends: Tensor | None
) -> Tensor:
    """As a model would write it: in the input's dtype, and with no step that the form does not need."""
    logits = x if scale == 1 else x * scale
    logits = logits if mask is None else logits + mask
    if not causal and starts is None and ends is None:
        return logits.softmax(-1).to(x.dtype)
    first, end = (None if bound is None else bound[..., None] for bound in (starts, ends))
    hidden = hidden_columns(x, first, end, causal)
    y = logits.masked_fill(hidden, -math.inf).softmax(-1).to(x.dtype)
    return y if starts is None and ends is None else y.masked_fill(hidden, 0)  # a row may be empty


def _padding_mask(make: Inputs, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One for all heads, as Transformers makes it, over a bias that makes a misplaced read show."""
    sizes = shape[0], *[1] * (len(shape) - 3), *shape[-2:]
    return make.normal(*sizes, dtype=dtype).masked_fill(~make.booleans(*sizes), torch.finfo(dtype).min)


def sample(form: str, shape: tuple[int, ...], dtype: torch.dtype, name: str = "") -> Sample:
    """The forms are those of Gaudi's operators, and "everything" at once."""
    width, per_sequence = shape[-1], (shape[0], *[1] * (len(shape) - 2))

    def arguments(make: Inputs) -> tuple[Any, ...]:
        x = make.normal(*shape, dtype=dtype, scale=4 if form == "ragged" else 4 / _SCALE)
        mask = _padding_mask(make, shape, dtype) if form in ("masked", "everything") else None
        starts = ends = None
        if form == "ragged":
            ends = make.integers(*shape[:-1], below=width + 1).int()
        elif form in ("padded triangular", "everything"):
            padding = make.integers(2, *per_sequence, below=min(shape[-2:]) // 4 + 1)
            starts, ends = padding[0], width - padding[1]
        return x, 1.0 if form == "ragged" else _SCALE, mask, form not in ("masked", "ragged"), starts, ends

    return Sample(f"{name} {form} {list(shape)} {SHORT_NAMES[dtype]}".strip(), ours, plain, arguments, gradients=(0,))


def _ragged_plain(x: Tensor, dim: int, half_to_float: bool, counts: Tensor) -> Tensor:
    x = x.movedim(dim, -1).to(torch.promote_types(x.dtype, fp32) if half_to_float else x.dtype)
    return plain(x, 1.0, None, False, None, counts.view(x.shape[:-1])).movedim(-1, dim)


def _garbage_above_the_diagonal(make: Inputs) -> tuple[Tensor]:
    x = make.normal(2, 70, 200, dtype=bf16, scale=4)
    return (x.masked_fill(hidden_columns(x, None, None, True), math.nan),)


SAMPLES = [
    sample("masked", (2, 3, 7, 200), bf16),
    sample("padded triangular", (3, 45, 200), bf16),
    sample("ragged", (5, 7, 200), bf16),
    sample("everything", (2, 2, 41, 37), fp32),
    sample("ragged", (3, 70000), fp16),
    Sample(
        "triu_masked_softmax, with NaN above the diagonal",
        triu_masked_softmax,
        lambda x: plain(x, 1.0, None, True, None, None),
        _garbage_above_the_diagonal,
        gradients=(0,),
    ),
    Sample(
        "RaggedSoftmax, middle axis",
        RaggedSoftmax.apply,
        _ragged_plain,
        lambda make: (make.normal(3, 200, 5, dtype=bf16, scale=4), 1, False, make.integers(15, below=201)),
        gradients=(0,),
    ),
]


def _bad_call(label: str, error: type[Exception], message: str, **keywords: Callable[[Inputs], Any]) -> BadCall:
    def call(x: Tensor, given: dict[str, Any]) -> Tensor:
        return functional.masked_softmax(x, **given)

    return BadCall(label, call, lambda m: (m.normal(2, 3, 8), {k: f(m) for k, f in keywords.items()}), error, message)


def _bad_ragged(label: str, error: type[Exception], message: str, dim: Any, *counts: int) -> BadCall:
    def arguments(make: Inputs) -> tuple[Any, ...]:
        return make.normal(3, 3, 8), dim, False, make.integers(*counts, below=3)

    return BadCall(label, RaggedSoftmax.apply, arguments, error, message)


BAD_CALLS = [
    _bad_call("boolean mask", TypeError, "mask must have dtype .* got torch.bool", mask=lambda m: m.booleans(8)),
    _bad_call("mask's shape", ValueError, r"mask must broadcast to \[2, 3, 8\], got \[7\]", mask=lambda m: m.normal(7)),
    _bad_call("mask's device", ValueError, "mask must be on .* got meta", mask=lambda m: m.normal(8).to("meta")),
    _bad_call("float ends", TypeError, "ends must have dtype .* got torch.float32", ends=lambda m: m.normal(3)),
    _bad_call("starts' shape", ValueError, r"starts .* \[2, 3\], got \[2\]", starts=lambda m: m.integers(2, below=8)),
    _bad_call("starts as a number", TypeError, "starts must be a tensor, got int", starts=lambda m: 3),
    _bad_call("scale", TypeError, "scale must be a number, got str", scale=lambda m: "1"),
    _bad_call("dtype", TypeError, "dtype must be .* got torch.int32", dtype=lambda m: torch.int32),
    _bad_ragged("dim", IndexError, "dim must be from -3 to 2, got 3", 3, 9),
    _bad_ragged("dim's type", TypeError, "dim must be an integer, got NoneType", None, 9),
    _bad_ragged("a count for each matrix", ValueError, r"valid_count .* \[3, 3\] or flat, got \[3\]", -1, 3),
    BadCall("vector", triu_masked_softmax, lambda m: (m.normal(8),), ValueError, r"input .* two axes, got \[8\]"),
    BadCall("integers", triu_masked_softmax, lambda m: (m.integers(2, 8, below=9),), TypeError, "input .*int64"),
]


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"PyTorch": plain, "torch.compile": compiled(plain)}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 8 if device.type == "cuda" else 1
    bert, gpt2 = ("BERT", (4 * batch, 12, 512, 512)), ("GPT-2", (batch, 12, 1024, 1024))
    # With the share of the columns that is visible, and so must be read.
    forms = [("masked", *bert, 1.0), ("ragged", *bert, 0.5), ("triangular", *gpt2, 0.5)]
    forms.append(("padded triangular", "GPT-2", (4 * batch, 12, 512, 512), 0.375))
    benchmarks = []
    for dtype in (bf16, fp32):
        for form, name, shape, visible in forms:
            case, size = sample(form, shape, dtype, name), torch.Size(shape).numel() * dtype.itemsize
            read, mask = int(size * visible), size // shape[1] if form == "masked" else 0
            forward = replace(case, gradients=())
            benchmarks.append(Benchmark("Masked softmax forward", forward, _peers, read + mask + size))
            benchmarks.append(Benchmark("Masked softmax backward", case, _peers, 2 * read + size))
    return benchmarks


CASES = Cases("masked_softmax", SAMPLES, BAD_CALLS, _benchmarks)
