import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample, both_passes
from hpex_hidet._cases.peers import compiled

fp32, bf16, fp16 = DTYPES


def plain(
    x: Tensor, target: Tensor, weight: Tensor | None = None, softcap: float | None = None, **options: Any
) -> Tensor:
    return F.cross_entropy(x if softcap is None else softcap * torch.tanh(x / softcap), target, weight, **options)


def plain_head(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None, **options: Any
) -> Tensor:
    logits = F.linear(x, matrix.flatten(0, -2), None if bias is None else bias.flatten())
    return plain(logits.view(*x.shape[:-1], *matrix.shape[:-1]), target, weight, **options)


def head(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None, **options: Any
) -> Tensor:
    return functional.linear_cross_entropy(x, matrix, target, linear_bias=bias, weight=weight, **options)


def labels(make: Inputs, *shape: int, classes: int) -> Tensor:
    """Every fifth is ignored."""
    target = make.integers(*shape, below=classes)
    target.view(-1)[1::5] = -100
    return target


def _goal(make: Inputs, shape: tuple[int, ...], dtype: torch.dtype, soft: bool, weighted: bool) -> tuple[Any, Any]:
    axis = min(len(shape) - 1, 1)
    weight = (make.normal(shape[axis]).abs() + 0.25).to(dtype) if weighted else None
    if soft:
        return make.normal(*shape, scale=2).softmax(axis).to(dtype), weight
    return labels(make, *shape[:axis], *shape[axis + 1 :], classes=shape[axis]), weight


def _label(name: str, shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> str:
    words = (key if value is True else f"{key} {value}" for key, value in options.items() if value)
    return ", ".join([f"{name} {list(shape)} {SHORT_NAMES[dtype]}".strip(), *words])


def sample(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    soft: bool = False,
    weighted: bool = False,
    name: str = "",
    **options: Any,
) -> Sample:
    """A `soft` target has probabilities."""

    def arguments(make: Inputs) -> tuple[Any, ...]:
        return make.normal(*shape, dtype=dtype, scale=4), *_goal(make, shape, dtype, soft, weighted)

    label = _label(name, shape, dtype, soft=soft, weighted=weighted, **options)
    functions = partial(functional.cross_entropy, **options), partial(plain, **options)
    return Sample(label, *functions, arguments, gradients=(0, 1) if soft else (0,))


def head_sample(
    shape: tuple[int, ...],
    features: int,
    dtype: torch.dtype,
    bias: bool = False,
    soft: bool = False,
    weighted: bool = False,
    name: str = "linear",
    **options: Any,
) -> Sample:
    """`shape` is the logits'."""
    tokens, outputs = (shape[:1], shape[1:]) if len(shape) > 1 else ((), shape)

    def arguments(make: Inputs) -> tuple[Any, ...]:
        x = make.normal(*tokens, features, dtype=dtype)
        matrix = make.normal(*outputs, features, dtype=dtype, scale=2 / math.sqrt(max(features, 1)))
        return (
            x,
            matrix,
            make.normal(*outputs, dtype=dtype) if bias else None,
            *_goal(make, shape, dtype, soft, weighted),
        )

    label = _label(name, shape, dtype, features=features, bias=bias, soft=soft, weighted=weighted, **options)
    return Sample(label, partial(head, **options), partial(plain_head, **options), arguments, (0, 1, 2)[: 2 + bias])


def extremes(make: Inputs) -> tuple[Tensor, Tensor]:
    x, target = make.normal(8, 5000, scale=4), make.integers(8, below=400) + 4600
    x[0] += 1000
    x[1] -= 10000
    x[2, :4500], x[3], x[4, 7], x[5, 199], x[6, target[6]] = -math.inf, -math.inf, math.inf, math.nan, -math.inf
    return x, target


SAMPLES = [
    sample((19, 5000), fp32),
    sample((19, 5000), fp32, weighted=True, reduction="none"),
    sample((37, 200), bf16, weighted=True, label_smoothing=0.1, softcap=5.0),
    sample((3, 21, 5, 7), fp16, soft=True, weighted=True, label_smoothing=0.2, reduction="sum"),
    head_sample((37, 2504), 48, fp32),
    Sample(
        "large, infinite and NaN logits",
        partial(functional.cross_entropy, reduction="none"),
        partial(plain, reduction="none"),
        extremes,
        gradients=(0,),
    ),
]


def _bad(label: str, error: type[Exception], message: str, **changes: Any) -> BadCall:
    """A change is a value, or a function of the maker."""

    def arguments(make: Inputs) -> list[dict[str, Any]]:
        good = {"input": make.normal(4, 8), "target": make.integers(4, below=8)}
        good |= {"linear_weight": make.normal(8, 8)} if label.startswith("linear") else {}
        return [good | {name: change(make) if callable(change) else change for name, change in changes.items()}]

    function: Any = functional.linear_cross_entropy if label.startswith("linear") else functional.cross_entropy
    return BadCall(label, lambda named: function(**named), arguments, error, message)


BAD_CALLS = [
    _bad("integers", TypeError, "input must have dtype.*int64", input=lambda m: m.integers(4, 8, below=9)),
    _bad("scalar", ValueError, "input must have at least one axis", input=lambda m: m.normal()),
    _bad("list", TypeError, "target must be a tensor, got list", target=[1, 2, 3, 4]),
    _bad("int32", TypeError, "target must have dtype.*got torch.int32", target=lambda m: m.integers(4, below=8).int()),
    _bad(
        "labels", ValueError, r"target must be integer labels of shape \[4\]", target=lambda m: m.integers(5, below=8)
    ),
    _bad(
        "float labels", ValueError, r"probabilities of shape \[4, 8\], got torch.float32", target=lambda m: m.normal(4)
    ),
    _bad("weight", ValueError, r"weight must have shape \[8\], got \[4\]", weight=lambda m: m.normal(4)),
    _bad("learned weight", RuntimeError, "weight requires a gradient", weight=lambda m: m.normal(8).requires_grad_()),
    _bad("reduction", ValueError, "reduction must be 'none', 'mean' or 'sum', got 'max'", reduction="max"),
    _bad("smoothing", ValueError, "label_smoothing must be from 0 to 1, got 1.5", label_smoothing=1.5),
    _bad("softcap", ValueError, "softcap must be positive and finite, got 0", softcap=0),
    _bad("ignore_index", TypeError, "ignore_index must be an integer, got NoneType", ignore_index=None),
    _bad(
        "nothing to ignore", ValueError, "ignore_index has no meaning", target=lambda m: m.normal(4, 8), ignore_index=1
    ),
    _bad("linear, rank", ValueError, r"input must have shape \[N, features\]", input=lambda m: m.normal(1, 4, 8)),
    _bad("linear, features", ValueError, r"linear_weight must have shape \[C, 9\]", input=lambda m: m.normal(4, 9)),
    _bad("linear, dtypes", TypeError, "linear_weight must have dtype", input=lambda m: m.normal(4, 8, dtype=bf16)),
    _bad("linear, bias", ValueError, r"linear_bias must have shape \[8\]", linear_bias=lambda m: m.normal(4)),
    _bad("linear, options", TypeError, "options must be a LinearCrossEntropyOptions or None, got int", options=3),
    _bad("linear, softcap", ValueError, "softcap must be positive and finite, got -1", softcap=-1.0),
]


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"F.cross_entropy": plain, "torch.compile": compiled(plain)}


def _chunked(x: Tensor, matrix: Tensor, bias: None, target: Tensor, weight: None) -> Tensor:
    return F.linear_cross_entropy(x, matrix, target, options=torch.nn.LinearCrossEntropyOptions())


def _step(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Both passes, since some do most of backward's work in forward. It gives the weight's gradient."""

    def step(x: Tensor, matrix: Tensor, *rest: Any) -> Tensor:
        leaves = x.detach().requires_grad_(), matrix.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(loss(*leaves, *rest), leaves)[1]

    return step


def _head_peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    losses = {"eager": plain_head, "torch's chunks": _chunked, "torch.compile": compiled(plain_head)}
    return {name: _step(loss) for name, loss in losses.items()}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 16 if device.type == "cuda" else 1
    shapes: dict[str, tuple[int, ...]] = {"ImageNet": (1024, 1000), "segmentation": (batch, 21, 256, 256)}
    shapes |= {"GPT-2": (256 * batch, 50257), "Llama-3": (128 * batch, 128256)}
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, shape in shapes.items():
            case, size = sample(shape, dtype, name=name), math.prod(shape) * dtype.itemsize
            read = size * 4 // 5  # ignored rows are not
            benchmarks.append(Benchmark("Cross entropy forward", replace(case, gradients=()), _peers, read))
            benchmarks.append(Benchmark("Cross entropy backward", case, _peers, read + size))
        case = head_sample((tokens := 512 * batch, 49152), 576, dtype, name="SmolLM2")
        case = replace(case, function=_step(case.function), reference=_step(case.reference), gradients=())
        flops = 6 * (tokens * 4 // 5) * 49152 * 576
        benchmarks.append(Benchmark("Linear cross entropy, both passes", case, _head_peers, flops=flops))
    return benchmarks


def _with_shape(x: Tensor) -> None:
    x = torch.atleast_2d(x).flatten(0, -2)
    both_passes(functional.cross_entropy, (x, x.new_zeros(len(x), dtype=torch.int64)), (0,))


CASES = Cases("cross_entropy", SAMPLES, BAD_CALLS, _benchmarks, with_shape=_with_shape)
