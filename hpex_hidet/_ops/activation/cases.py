from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from _hpex_kernels.activation.schedule import Kind
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample, both_passes
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.activation import activate, activate_halves, reference

fp32, bf16, fp16 = DTYPES

_PUBLIC: dict[tuple[Kind, str], Callable[..., Tensor]] = {
    ("silu", "gate"): functional.swiglu,
    ("gelu", "gate"): functional.geglu,
    ("gelu_tanh", "gate"): partial(functional.geglu, approximate="tanh"),
    ("silu", "alone"): functional.silu,
    ("gelu", "alone"): functional.gelu,
    ("gelu_tanh", "alone"): partial(functional.gelu, approximate="tanh"),
    ("relu", "alone"): functional.relu,
}


def ours(kind: Kind, form: str) -> Callable[..., Tensor]:
    """The form is "alone", "gate" or "halves"."""
    if form == "halves":
        return partial(activate_halves, kind=kind)
    return _PUBLIC.get((kind, form), lambda x, up=None: activate(x, up, kind))


def plain(kind: Kind, form: str) -> Callable[..., Tensor]:
    """As a model writes it."""
    function = reference.FUNCTIONS[kind]

    def gate(x: Tensor, up: Tensor) -> Tensor:
        return function(x) * up

    def halves(both: Tensor) -> Tensor:
        return gate(*both.chunk(2, -1))

    def alone(x: Tensor) -> Tensor:
        return function(x)

    return gate if form == "gate" else halves if form == "halves" else alone


def sample(kind: Kind, form: str, shape: tuple[int, ...], dtype: torch.dtype, name: str = "") -> Sample:
    positions = (0, 1) if form == "gate" else (0,)

    def arguments(make: Inputs) -> list[Tensor]:
        return [make.normal(*shape, dtype=dtype, scale=2) for _ in positions]

    label = f"{name} {kind} {form} {list(shape)} {SHORT_NAMES[dtype]}".strip()
    return Sample(label, ours(kind, form), plain(kind, form), arguments, positions)


_SWIGLU = sample("silu", "gate", (3, 7, 200), bf16)

SAMPLES = [
    _SWIGLU,
    sample("gelu", "alone", (5, 8001), fp32),
    sample("gelu_tanh", "halves", (9, 400), fp16),
    replace(_SWIGLU, label="chunks of a projection", arguments=lambda m: m.normal(2, 5, 96, dtype=bf16).chunk(2, -1)),
    replace(_SWIGLU, label="misaligned", arguments=lambda m: [m.misaligned(3, 704, dtype=bf16) for _ in range(2)]),
]

BAD_CALLS = [
    BadCall(
        "integers", functional.gelu, lambda m: (m.integers(8, below=9),), TypeError, "input must have dtype.*int64"
    ),
    BadCall("a number", functional.silu, lambda m: (2.0,), TypeError, "input must be a tensor, got float"),
    BadCall("sparse", functional.relu, lambda m: (m.normal(2, 8).to_sparse(),), TypeError, "input must be a dense"),
    BadCall("no up", functional.swiglu, lambda m: (m.normal(8), None), TypeError, "up must be a tensor, got NoneType"),
    BadCall("integer up", functional.swiglu, lambda m: (m.normal(8), m.integers(8, below=9)), TypeError, "up.*int64"),
    BadCall("short up", functional.geglu, lambda m: (m.normal(8), m.normal(7)), ValueError, r"up.*\[8\], got \[7\]"),
    BadCall("up elsewhere", functional.geglu, lambda m: (m.normal(8), m.normal(8).to("meta")), ValueError, "up.*meta"),
    BadCall("approximation", functional.gelu, lambda m: (m.normal(8), "fast"), ValueError, "approximate.*got 'fast'"),
    BadCall("odd width", activate_halves, lambda m: (m.normal(2, 7), "silu"), ValueError, r"halves.*got \[2, 7\]"),
    BadCall("kind", activate, lambda m: (m.normal(8), None, "mish"), ValueError, "kind must be one of.*got 'mish'"),
]


def _peers(function: Callable[..., Tensor], device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"eager": function, "torch.compile": compiled(function)}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    tokens = 8192 if device.type == "cuda" else 1024
    layers: list[tuple[str, Kind, str, int]] = [
        ("SmolLM2", "silu", "gate", 1536),
        ("Phi-3", "silu", "halves", 16384),
        ("Gemma 3", "gelu_tanh", "gate", 6912),
        ("BERT", "gelu", "alone", 3072),
    ]
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, kind, form, width in layers:
            case = sample(kind, form, (tokens, width), dtype, name)
            peers, size = partial(_peers, case.reference), tokens * width * dtype.itemsize
            inputs, output = size * len(case.gradients), size // 2 if form == "halves" else size
            benchmarks.append(Benchmark("Activation forward", replace(case, gradients=()), peers, inputs + output))
            benchmarks.append(Benchmark("Activation backward", case, peers, 2 * inputs + output))
    return benchmarks


def _with_shape(x: Tensor) -> None:
    both_passes(functional.swiglu, (x, torch.empty_like(x)), (0, 1))


CASES = Cases("activation", SAMPLES, BAD_CALLS, _benchmarks, with_shape=_with_shape)
