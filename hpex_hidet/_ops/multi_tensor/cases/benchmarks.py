"""One step on the parameters of SmolLM2-135M: 272 tensors, from 576 elements to 28 million."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet import optimizers
from hpex_hidet._cases.case import SHORT_NAMES, Benchmark, Inputs, Sample, Stepper
from hpex_hidet._ops.multi_tensor.cases import foreach, plain
from hpex_hidet._ops.multi_tensor.cases.phases import PhasedLamb
from hpex_hidet._ops.multi_tensor.cases.samples import Maker, Shapes, bf16, fp32, with_gradients
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm

_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
SMOLLM2: Shapes = [(49152, 576), *_LAYER * 30, (576,)]
_FUSED, _FOREACH = "fused=True", "foreach"

Start = Callable[..., Stepper]


def _arguments(make: Inputs, shapes: Shapes, dtype: torch.dtype) -> list[Tensor]:
    """Views of two pools, as drawing every value would take longer than the timing. Each contender copies them."""
    sizes, tensors = [math.prod(shape) for shape in shapes], []
    for scale in (0.02, 1e-3):
        block = make.normal(1_000_003, dtype=dtype, scale=scale)
        pool = block.repeat(max(sizes) // len(block) + 2)
        tensors += [
            pool[64 * i :][:size].view(shape) for i, (size, shape) in enumerate(zip(sizes, shapes, strict=True))
        ]
    return tensors


def _stepping(make: Maker, *tensors: Tensor) -> Stepper:
    params = with_gradients(tensors)
    return Stepper(make(params).step, params)


def _clipping(clipper: Any, max_norm: float, *tensors: Tensor) -> Stepper:
    params = list(map(torch.Tensor.detach, tensors[: len(tensors) // 2]))
    grads = [grad.clone() for grad in tensors[len(params) :]]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return Stepper(partial(clipper(params, max_norm).clip_norm, params), grads)


def _averaging(averager: Any, *tensors: Tensor) -> Stepper:
    start = torch.nn.ParameterList(tensors[len(tensors) // 2 :])
    average = averager(start, decay=0.9, updates=2000)
    model = torch.nn.ParameterList([tensor.clone() for tensor in tensors[: len(start)]])
    return Stepper(partial(average.update, model), average.updated_ema)


def _optimizer(kind: Any, **options: Any) -> Start:
    return partial(_stepping, partial(kind, **options))


def _lars(lars: Any, inner: Any) -> Start:
    return partial(_stepping, lambda ps: lars(inner(ps, lr=1, momentum=0.9, weight_decay=0.01), [True] * len(ps), 0.2))


class _Race(NamedTuple):
    ours: Start
    reference: Start
    peers: Mapping[str, Start]
    passes: int
    """How often a step must read or write each element."""


def _against_torch(kinds: Sequence[Any], passes: int, own: Mapping[str, float] | None = None, **options: Any) -> _Race:
    ours, reference = (_optimizer(kind, **options, **own or {}) for kind in kinds[:2])
    return _Race(ours, reference, {_FUSED: _optimizer(kinds[2], fused=True, **options)}, passes)


def _against_foreach(start: Callable[[Any], Start], kinds: Sequence[Any], passes: int) -> _Race:
    ours, reference, peer = map(start, kinds)
    return _Race(ours, reference, {_FOREACH: peer}, passes)


_SGD = {"lr": 5.0, "momentum": 0.9, "weight_decay": 0.01}
_TORCHS_FIRST_EPS = {"eps": 1e-8 * math.sqrt(1 - 0.999)}  # with which Gaudi's first step is the same as torch's
_ALWAYS_EXCEEDED = 2.0**-20  # below clipping's own epsilon, so gradients are scaled however often they have been

_RACES = {
    "FusedAdamW": _against_torch(
        (optimizers.FusedAdamW, plain.AdamW, torch.optim.AdamW), 7, _TORCHS_FIRST_EPS, lr=0.01, weight_decay=0.1
    ),
    "FusedSGD": _Race(
        _optimizer(optimizers.FusedSGD, **_SGD),
        _optimizer(plain.SGD, **_SGD),
        {
            _FUSED: _optimizer(torch.optim.SGD, fused=True, **_SGD),
            _FOREACH: _optimizer(torch.optim.SGD, foreach=True, **_SGD),  # the first is wrong in bfloat16 on a CPU
        },
        passes=5,
    ),
    "FusedAdagrad": _against_torch((optimizers.FusedAdagrad, plain.Adagrad, torch.optim.Adagrad), 5, lr=0.01),
    "FusedLamb": _against_foreach(partial(_optimizer, lr=0.2), (optimizers.FusedLamb, plain.Lamb, foreach.Lamb), 11),
    "Lamb's phases": _against_foreach(partial(_optimizer, lr=0.2), (PhasedLamb, plain.Lamb, foreach.Lamb), 11),
    "FusedLars": _Race(
        _lars(optimizers.FusedLars, optimizers.FusedResourceApplyMomentum),
        _lars(plain.Lars, plain.ResourceApplyMomentum),
        {_FOREACH: _optimizer(foreach.Lars, lr=1, momentum=0.9, weight_decay=0.01, eeta=0.2)},
        passes=10,
    ),
    "FusedClipNorm": _against_foreach(
        lambda kind: partial(_clipping, kind, _ALWAYS_EXCEEDED), (FusedClipNorm, plain.ClipNorm, foreach.ClipNorm), 3
    ),
    "FusedClipNorm within the limit": _against_foreach(
        lambda kind: partial(_clipping, kind, 1e3), (FusedClipNorm, plain.ClipNorm, foreach.ClipNorm), 1
    ),
    "FusedEMA": _against_foreach(lambda kind: partial(_averaging, kind), (FusedEMA, plain.EMA, foreach.EMA), 3),
}

_BYTES_IN_16_BITS = {
    "FusedAdamW": 26,
    "FusedSGD": 18,
    "FusedAdagrad": 18,
    "FusedLamb": 38,
    "FusedLars": 28,
    "FusedEMA": 10,
}
"""What a step moves for each element, where the state is float32 and there is a remainder."""


def _benchmark(name: str, dtype: torch.dtype, shapes: Shapes) -> Benchmark:
    race, arguments = _RACES[name], partial(_arguments, shapes=shapes, dtype=dtype)
    sample = Sample(f"{name}, {len(shapes)} tensors, {SHORT_NAMES[dtype]}", race.ours, race.reference, arguments)
    group = "Optimizers that torch fuses" if _FUSED in race.peers else "Other optimizers, clipping and averaging"
    each = _BYTES_IN_16_BITS[name] if dtype is bf16 and name in _BYTES_IN_16_BITS else race.passes * dtype.itemsize
    size = each * sum(map(math.prod, shapes))
    return Benchmark(group, sample, lambda device: race.peers, size, in_place=True)


def benchmarks(device: torch.device) -> list[Benchmark]:
    return [_benchmark(name, dtype, SMOLLM2) for name in _RACES for dtype in (fp32, bf16)]


def host_steps() -> list[Benchmark]:
    """As many tensors, each so small that the kernel's own time counts for little."""
    tiny = [_benchmark(name, fp32, [(16,)] * len(SMOLLM2)) for name in ("FusedAdamW", "FusedClipNorm")]
    return [replace(benchmark, group="Host time of one step", bytes_moved=0) for benchmark in tiny]
