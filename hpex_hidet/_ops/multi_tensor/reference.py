"""Each multi-tensor rule, one row at a time. A rule returns its written columns and then the terms of its measures."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace as Scalars

import torch
from torch import Tensor

from _hpex_kernels.multi_tensor.rules import RULES
from hpex_hidet._ops.multi_tensor import remainders

Results = Sequence[Tensor]
_FP8_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def _moments(s: Scalars, m: Tensor, v: Tensor, g: Tensor) -> Results:
    return s.beta1 * m + s.rest1 * g, s.beta2 * v + s.rest2 * g * g


def _corrections(s: Scalars, t: Tensor) -> Results:
    return -torch.expm1(t * s.log_beta1), -torch.expm1(t * s.log_beta2)


def _adamw(s: Scalars, w: Tensor, m: Tensor, v: Tensor, g: Tensor) -> Results:
    (m, v), (first, second) = _moments(s, m, v, g), _corrections(s, s.t)
    return w * (1 - s.lr * s.weight_decay) - s.lr * second.sqrt() / first * m / (v.sqrt() + s.eps), m, v


def scale_for(peak: Tensor, ceiling: float, otherwise: Tensor) -> Tensor:
    """The largest power of two that keeps the peak under the ceiling."""
    power = (ceiling / peak.double()).log2().floor().clamp(max=126)
    return torch.where((peak > 0) & (power >= -126), power.exp2().to(otherwise.dtype), otherwise)


def _rescale(s: Scalars, first: Tensor, second: Tensor) -> Results:
    return scale_for(s.given[0], s.ceiling1, first), scale_for(s.given[1], s.ceiling2, second)


def _moment_peaks(s: Scalars, m: Tensor, v: Tensor, g: Tensor) -> Results:
    return [moment.abs() for moment in _moments(s, m / s.exp_avg_scale, v / s.exp_avg_sq_scale, g)]


def _scaled_adamw(s: Scalars, w: Tensor, m: Tensor, v: Tensor, g: Tensor) -> Results:
    w, m, v = _adamw(s, w, m / s.exp_avg_scale, v / s.exp_avg_sq_scale, g)
    first, second = _rescale(s, s.exp_avg_scale, s.exp_avg_sq_scale)
    return w, m * first, (v * second).clamp(min=s.floor2).where(v > 0, v)


def _torch_adam(s: Scalars, w: Tensor, m: Tensor, v: Tensor, *rest: Tensor) -> Results:
    """`rest` is the gradient, after AMSGrad's largest second moment if there is one."""
    (m, v), (first, second) = _moments(s, m, v, s.grad_sign * rest[-1] + s.l2 * w), _corrections(s, s.step + 1)
    seconds = [v, *(torch.maximum(v, most) for most in rest[:-1])]
    return w * (1 - s.lr * s.weight_decay) - s.lr / first * m / ((seconds[-1] / second).sqrt() + s.eps), m, *seconds


def _sgd_momentum(s: Scalars, w: Tensor, b: Tensor, g: Tensor, nesterov: bool = False) -> Results:
    d = g + s.weight_decay * w
    b = s.momentum * b + s.undamped * d
    return w - s.lr * (d + s.momentum * b if nesterov else b), b


def _adagrad(s: Scalars, w: Tensor, squares: Tensor, g: Tensor) -> Results:
    d = g + s.weight_decay * w
    squares = squares + d * d
    return w - s.lr / (1 + (s.t - 1) * s.lr_decay) * d / (squares.sqrt() + s.eps), squares


def _lamb_direction(s: Scalars, w: Tensor, m: Tensor, v: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return m / first / ((v / second).sqrt() + s.eps) + s.weight_decay * w


def _lamb_moments(s: Scalars, m: Tensor, v: Tensor, w: Tensor, g: Tensor) -> Results:
    norm = s.given[0].sqrt()
    m, v = _moments(s, m, v, g * torch.where(norm > s.max_grad_norm, s.max_grad_norm / norm, 1))
    return m, v, w * w, _lamb_direction(s, w, m, v, *_corrections(s, s.t)).square()


def _trust(s: Scalars, w_norm: Tensor, u_norm: Tensor) -> Tensor | float:
    return torch.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1) if s.adapts else 1


def _lamb(s: Scalars, w: Tensor, m: Tensor, v: Tensor) -> Results:
    return [w - s.lr * _trust(s, *s.given.sqrt()) * _lamb_direction(s, w, m, v, *_corrections(s, s.t))]


def _lamb_divisor(s: Scalars, divisor: Tensor) -> Results:
    norm = s.given[0].sqrt()
    return [torch.where(norm > s.max_grad_norm, norm / s.max_grad_norm, 1)]


def _lamb_phase1(s: Scalars, m: Tensor, v: Tensor, old_u: Tensor, w: Tensor, g: Tensor) -> Results:
    m, v = _moments(s, m, v, g / s.given[0])
    u = _lamb_direction(s, w, m, v, *s.given[1:])
    return m, v, u, w * w, u * u


def _lars(s: Scalars, g: Tensor, w: Tensor) -> Results:
    w_norm, g_norm = s.given.sqrt()
    trust = torch.where((w_norm > 0) & (g_norm > 0), s.eeta * w_norm / (g_norm + s.weight_decay * w_norm + s.eps), 1)
    return [s.lr * trust * (g + s.weight_decay * w)]


def _apply_momentum(s: Scalars, w: Tensor, b: Tensor, g: Tensor) -> Results:
    b = s.momentum * b + s.grad_sign * g
    return w + b, b


_MATHS: dict[str, Callable[..., Results]] = {
    "adamw": _adamw,
    "moment_peaks": _moment_peaks,
    "scaled_adamw": _scaled_adamw,
    "rescale": _rescale,
    "adam": _torch_adam,
    "amsgrad": _torch_adam,
    "sgd": lambda s, w, g: [w - s.lr * (g + s.weight_decay * w)],
    "sgd_momentum": _sgd_momentum,
    "sgd_nesterov": lambda s, w, b, g: _sgd_momentum(s, w, b, g, nesterov=True),
    "adagrad": _adagrad,
    "lamb_moments": _lamb_moments,
    "lamb": _lamb,
    "lamb_divisor": _lamb_divisor,
    "lamb_phase1": _lamb_phase1,
    "lamb_norms": lambda s, w_norm, u_norm: s.given.sqrt().unbind(),
    "lamb_phase2": lambda s, w, u: [w + s.lr * _trust(s, s.weight_norm, s.adam_norm) * u],
    "lars_squares": lambda s, w, g: [w * w, g * g],
    "lars": _lars,
    "lars_skipped": lambda s, g, w: [s.lr * g],
    "apply_momentum": _apply_momentum,
    "apply_gradient": lambda s, w, g: [w + g],
    "squares": lambda s, g: [g * g],
    "total": lambda s, terms: [terms],
    "root": lambda s, norm: [s.given[0].sqrt()],
    "clip": lambda s, g: [g * (s.lr / (s.given[0].sqrt() + 1e-6)).clamp(max=1)],
    "moving_average": lambda s, average, x: [s.decay * average + s.rest * x],
}


def _rounded_stochastically(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    limits, noise = torch.finfo(dtype), torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
    step = (x.abs().clamp(min=limits.smallest_normal).log2().floor() - _FP8_MANTISSA_BITS[dtype]).exp2()
    return ((x / step + noise).floor() * step).clamp(-limits.max, limits.max)


def _combined(terms: Tensor, how: str) -> Tensor:
    return terms.nan_to_num(0, torch.inf).max() if how == "max" and terms.numel() else terms.sum()


def apply(
    name: str,
    columns: Sequence[Sequence[Tensor]],
    settings: Mapping[str, float],
    lr: float | Tensor,
    steps_done: Tensor | None,
    given: Tensor | None,
) -> Tensor:
    """Updates the written columns, and returns `[rows, measures]`."""
    rule, found, steps = RULES[name], [], [0] if steps_done is None else steps_done.reshape(-1).tolist()
    generator, last = torch.Generator(), len(rule.written) - 1
    for number, row in enumerate(zip(*columns, strict=True)):
        dtype = torch.float64 if any(tensor.dtype is torch.float64 for tensor in row) else torch.float32
        values, cells = [tensor.to(dtype) for tensor in row[: len(rule.streams)]], row[len(rule.streams) :]
        if rule.widens:
            values[0] = remainders.joined(row[0], values.pop(last)).to(dtype)
        done = steps[number % len(steps)]
        generator.manual_seed(hash((done, number)))
        s = Scalars(**settings, lr=float(lr), t=values[0].new_tensor(done + 1))
        vars(s).update({key: cell.to(dtype).reshape(()) for key, cell in zip(rule.cells, cells, strict=True)})
        s.given = None if given is None else given[number % len(given)]
        results = _MATHS[rule.widens or name](s, *values)
        if rule.widens:
            results = [*results, remainders.left_off(results[0], results[0].to(row[0].dtype))]
        measures = [_combined(terms, rule.combine) for terms in results[len(rule.written) :]]
        found.append(torch.stack(measures) if measures else values[0].new_empty(0))
        for tensor, result in zip(row[: len(rule.written)], results, strict=False):
            is_fp8 = tensor.dtype in _FP8_MANTISSA_BITS
            tensor.copy_(_rounded_stochastically(result, tensor.dtype, generator) if is_fp8 else result)
    return torch.stack(found)
