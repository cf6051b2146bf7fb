"""A sample's arguments are its parameters and then their gradients. It works on copies, and returns them joined."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import optimizers
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Inputs, Sample
from hpex_hidet._ops.multi_tensor.cases import plain
from hpex_hidet._ops.multi_tensor.cases.phases import PhasedLamb
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm

fp32, bf16, fp16 = DTYPES
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
SHAPES = (3, 37), (), (0, 5), (67001,), (16, 64)  # the fourth has several chunks and ends in part of a vector
Shapes = Sequence[tuple[int, ...]]
Maker = Callable[[list[Tensor]], Any]


def with_lars(lars: Any, inner: Any, params: list[Tensor]) -> Any:
    wrapped = inner(params, lr=0.5, momentum=0.9, weight_decay=0.1)
    return lars(wrapped, [i % 4 != 0 for i in range(len(params))], eeta=0.3)


def _both(ours: Any, theirs: Any, **options: Any) -> tuple[Maker, Maker]:
    return partial(ours, **options), partial(theirs, **options)


# The rates and eps are large, so that a mistake in any term shows beside the parameters.
_ADAM: dict[str, Any] = {"lr": 0.1, "betas": (0.8, 0.99), "eps": 1e-2, "weight_decay": 0.3}
_SGD: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.3}
OPTIMIZERS: dict[str, tuple[Maker, Maker]] = {
    "FusedAdamW": _both(optimizers.FusedAdamW, plain.AdamW, **_ADAM),
    "FusedSGD": _both(optimizers.FusedSGD, plain.SGD, **_SGD),
    "FusedSGD, momentum": _both(optimizers.FusedSGD, plain.SGD, **_SGD, momentum=0.9, dampening=0.2),
    "FusedSGD, Nesterov": _both(optimizers.FusedSGD, plain.SGD, **_SGD, momentum=0.9, nesterov=True),
    "FusedAdagrad": _both(optimizers.FusedAdagrad, plain.Adagrad, **_SGD, lr_decay=0.2, initial_accumulator_value=0.5),
    "FusedLamb": _both(optimizers.FusedLamb, plain.Lamb, **_ADAM, max_grad_norm=30.0),
    "FusedLars": (
        partial(with_lars, optimizers.FusedLars, optimizers.FusedResourceApplyMomentum),
        partial(with_lars, plain.Lars, plain.ResourceApplyMomentum),
    ),
    "FusedResourceApplyMomentum": _both(optimizers.FusedResourceApplyMomentum, plain.ResourceApplyMomentum, lr=0.1),
    "Adam": _both(optimizers.Adam, torch.optim.Adam, **_ADAM, maximize=True),
    "AdamW, AMSGrad": _both(optimizers.AdamW, torch.optim.AdamW, **_ADAM, amsgrad=True),
}
"""For each variant, how to make ours and the same maths in plain PyTorch."""


def joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _copy(tensor: Tensor) -> Tensor:
    """As far from alignment as the original."""
    skew = tensor.data_ptr() % 16 // tensor.itemsize
    return tensor.new_empty(tensor.numel() + skew)[skew:].view(tensor.shape).copy_(tensor)


def with_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    params = [_copy(tensor) for tensor in tensors[: len(tensors) // 2]]
    for param, grad in zip(params, tensors[len(params) :], strict=True):
        param.grad = _copy(grad)
    return params


def _trained(make: Maker, *tensors: Tensor) -> Tensor:
    params = with_gradients(tensors)
    optimizer = make(params)
    for factor in (1.0, -0.25, 0.5):
        for param, grad in zip(params, tensors[len(params) :], strict=True):
            torch.mul(grad, factor, out=param.grad)
        optimizer.step()
    return joined(params)


def _clipped(clipper: Any, *tensors: Tensor) -> Tensor:
    params = with_gradients(tensors)
    norm = clipper(params, 16.0).clip_norm(params)
    return joined([norm / 1024, *(param.grad for param in params if param.grad is not None)])


def _averaged(averager: Any, *tensors: Tensor) -> Tensor:
    start, later = (
        torch.nn.ParameterList(half) for half in (tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :])
    )
    average = averager(start, decay=0.9, updates=1500)
    for _ in range(2):
        average.update(later)
    return joined(average.updated_ema)


def _arguments(make: Inputs, dtype: torch.dtype, shapes: Shapes = SHAPES) -> list[Tensor]:
    return [make.normal(*shape, dtype=dtype, scale=scale) for scale in (0.2, 1.0) for shape in shapes]


def _sample(label: str, run: Any, ours: Any, theirs: Any, dtype: torch.dtype, shapes: Shapes = SHAPES) -> Sample:
    arguments = partial(_arguments, dtype=dtype, shapes=shapes)
    return Sample(f"{label} {SHORT_NAMES[dtype]}", partial(run, ours), partial(run, theirs), arguments)


def sample(name: str, dtype: torch.dtype, shapes: Shapes = SHAPES) -> Sample:
    if name == "FusedClipNorm":
        return _sample(name, _clipped, FusedClipNorm, plain.ClipNorm, dtype, shapes)
    if name == "FusedEMA":
        return _sample(name, _averaged, FusedEMA, plain.EMA, dtype, shapes)
    return _sample(name, _trained, *OPTIMIZERS[name], dtype, shapes)


def fp8_sample(dtype: torch.dtype) -> Sample:
    """Against exact moments. Rounding to e5m2 moves v by up to a quarter, and to e4m3 m by up to an eighth."""
    ours, exact = partial(optimizers.FusedAdamW, **_ADAM, moments_dtype=FP8), OPTIMIZERS["FusedAdamW"][1]
    return replace(_sample("FusedAdamW, fp8 moments,", _trained, ours, exact, dtype), slack=0.025)


def phases_sample(dtype: torch.dtype) -> Sample:
    return _sample("Lamb's phases", _trained, *_both(PhasedLamb, plain.Lamb, **_ADAM, max_grad_norm=30.0), dtype)


_WIDE_MOMENTS = _both(optimizers.FusedAdamW, plain.AdamW, **_ADAM, bias_correction=False, moments_dtype=(bf16, fp32))
NAMES = ("FusedClipNorm", *OPTIMIZERS, "FusedEMA")
SAMPLES = [
    *(sample(name, fp32) for name in NAMES),
    *(sample(name, bf16) for name in ("FusedClipNorm", "FusedAdamW", "FusedSGD, momentum", "FusedLamb")),
    sample("FusedAdagrad", fp16),
    _sample("FusedAdamW, moments in bf16 and fp32,", _trained, *_WIDE_MOMENTS, bf16),
    fp8_sample(fp32),
    phases_sample(fp32),
    _sample("FusedLamb, 200 tensors,", _trained, *OPTIMIZERS["FusedLamb"], fp32, [(n % 23,) for n in range(200)]),
    replace(
        sample("FusedAdamW", bf16),
        label="FusedAdamW, misaligned, bf16",
        arguments=lambda make: [make.misaligned(n, dtype=bf16) for n in (256, 9000) * 2],
    ),
]


def _stepped_with(grad: Tensor, param: Tensor) -> None:
    param.grad = grad
    optimizers.FusedAdamW([param]).step()


def _stepped_on_two_devices(*params: Tensor) -> None:
    optimizers.FusedSGD(with_gradients(params * 2), lr=0.1).step()


def _made(kind: Any, error: type[Exception], message: str, **options: Any) -> BadCall:
    label = f"{kind.__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"
    return BadCall(label, lambda param: kind([param], **options), lambda m: [m.normal(3)], error, message)


BAD_CALLS = [
    _made(optimizers.FusedAdamW, ValueError, "lr must be at least 0, got -1", lr=-1.0),
    _made(optimizers.FusedAdamW, ValueError, "eps must be at least 0, got nan", eps=float("nan")),
    _made(optimizers.FusedAdamW, TypeError, "lr must be a number, got str", lr="0.1"),
    _made(optimizers.FusedAdamW, ValueError, r"betas must .* less than 1, got \(0.9, 1.0\)", betas=(0.9, 1.0)),
    _made(optimizers.FusedAdamW, ValueError, "betas must be a pair", betas=0.9),
    _made(optimizers.FusedAdamW, ValueError, "moments_dtype must .* got torch.int8", moments_dtype=torch.int8),
    _made(optimizers.distributed.FusedAdamW, ValueError, "weight_decay must be at least 0", weight_decay=-1),
    _made(optimizers.FusedSGD, ValueError, "nesterov needs momentum", lr=0.1, nesterov=True),
    _made(optimizers.FusedSGD, ValueError, "dampening must be at least 0", lr=0.1, dampening=-1),
    _made(optimizers.FusedAdagrad, ValueError, "lr_decay must be at least 0", lr_decay=-1),
    _made(optimizers.FusedLamb, RuntimeError, "amsgrad must be False", amsgrad=True),
    _made(optimizers.FusedResourceApplyMomentum, ValueError, "nesterov needs momentum", lr=0.1, nesterov=True),
    _made(optimizers.FusedLars, TypeError, "optimizer must be a torch.optim.Optimizer, got list", skip_mask=[True]),
    _made(optimizers.Adam, ValueError, "differentiable must be False", differentiable=True),
    _made(FusedClipNorm, ValueError, "max_norm must be at least 0, got -1", max_norm=-1),
    _made(FusedEMA, ValueError, "decay must be at least 0", decay=-0.1),
    _made(FusedEMA, TypeError, "model must be a torch.nn.Module, got list"),
    BadCall("sparse gradient", _stepped_with, lambda m: (m.normal(3).to_sparse(), m.normal(3)), RuntimeError, "sparse"),
    BadCall(
        "integers", _stepped_with, lambda m: m.integers(2, 3, below=9).unbind(), TypeError, "param.*got torch.int64"
    ),
    BadCall(
        "two devices", _stepped_on_two_devices, lambda m: (m.normal(3), m.normal(3).to("meta")), ValueError, "meta"
    ),
]
