"""One step on the parameters of SmolLM2-135M: 272 tensors, from 576 elements to 28 million."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import optimizers
from hpex_hidet._cases.case import SHORT_NAMES, Benchmark, Inputs, Sample, Stepper
from hpex_hidet._cases.optimizers import foreach, plain
from hpex_hidet._cases.optimizers.samples import Maker, Shapes, bf16, fp32, with_gradients
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm

_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
SMOLLM2: Shapes = [(49152, 576), *_LAYER * 30, (576,)]
_AGAINST_FUSED, _AGAINST_FOREACH = "Optimizer step, against fused=True", "Optimizer step, against foreach"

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


def _contenders() -> Mapping[str, tuple[Start, Start, Start, int]]:
    """Ours, the reference, the peer, and how often each element must be read or written."""
    torch_adam, sgd = {"lr": 0.01, "weight_decay": 0.1}, {"lr": 5.0, "weight_decay": 0.01}
    adam = torch_adam | {"eps": 1e-8 * math.sqrt(1 - 0.999)}  # which makes the first step the same as torch's
    momentum, clippers = sgd | {"momentum": 0.9}, (FusedClipNorm, plain.ClipNorm, foreach.ClipNorm)

    def fused(
        ours: Any, reference: Any, peer: Any, options: Any, peer_options: Any = None
    ) -> tuple[Start, Start, Start]:
        own = _optimizer(ours, **options), _optimizer(reference, **options)
        return *own, _optimizer(peer, fused=True, **peer_options or options)

    def each(start: Callable[[Any], Start], kinds: Sequence[Any]) -> tuple[Start, Start, Start]:
        return start(kinds[0]), start(kinds[1]), start(kinds[2])

    return {
        "FusedAdamW": (*fused(optimizers.FusedAdamW, plain.AdamW, torch.optim.AdamW, adam, torch_adam), 7),
        "FusedSGD": (*fused(optimizers.FusedSGD, plain.SGD, torch.optim.SGD, momentum), 5),
        "FusedAdagrad": (*fused(optimizers.FusedAdagrad, plain.Adagrad, torch.optim.Adagrad, {"lr": 0.01}), 5),
        "FusedLamb": (*each(partial(_optimizer, lr=0.2), (optimizers.FusedLamb, plain.Lamb, foreach.Lamb)), 11),
        "FusedLars": (
            _lars(optimizers.FusedLars, optimizers.FusedResourceApplyMomentum),
            _lars(plain.Lars, plain.ResourceApplyMomentum),
            _optimizer(foreach.Lars, lr=1, momentum=0.9, weight_decay=0.01, eeta=0.2),
            10,
        ),
        # This limit is below clipping's own epsilon, so the gradients are scaled however often they have been.
        "FusedClipNorm": (*each(lambda kind: partial(_clipping, kind, 2.0**-20), clippers), 3),
        "FusedEMA": (*each(lambda kind: partial(_averaging, kind), (FusedEMA, plain.EMA, foreach.EMA)), 3),
    }


def _benchmark(name: str, dtype: torch.dtype, shapes: Shapes, group: str = "") -> Benchmark:
    ours, reference, peer, passes = _contenders()[name]
    is_fused = name in ("FusedAdamW", "FusedSGD", "FusedAdagrad")
    arguments = partial(_arguments, shapes=shapes, dtype=dtype)
    sample = Sample(f"{name}, {len(shapes)} tensors, {SHORT_NAMES[dtype]}", ours, reference, arguments)
    size = 0 if group else passes * sum(map(math.prod, shapes)) * dtype.itemsize
    peers = {"fused=True" if is_fused else "foreach": peer}
    group = group or (_AGAINST_FUSED if is_fused else _AGAINST_FOREACH)
    return Benchmark(group, sample, lambda device: peers, size, in_place=True)


def benchmarks(device: torch.device) -> list[Benchmark]:
    return [_benchmark(name, dtype, SMOLLM2) for name in _contenders() for dtype in (fp32, bf16)]


def host_benchmarks() -> list[Benchmark]:
    """As many tensors, each so small that the kernel's own time counts for little."""
    shapes = [(16,)] * len(SMOLLM2)
    return [_benchmark(name, fp32, shapes, "Host time of one step") for name in ("FusedAdamW", "FusedClipNorm")]
