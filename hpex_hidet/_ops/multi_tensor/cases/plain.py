"""Gaudi's classes as their definitions read, a tensor at a time. Arithmetic is in float32, or float64 for float64."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    # `sum` adds pairwise, where the CPU's `norm` loses digits on a long tensor.
    return torch.stack([widened(tensor).square().sum() for tensor in tensors]).sum().sqrt()


class _Plain(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        super().__init__(params, defaults)

    def stepped(self) -> Iterator[tuple[dict[str, Any], Tensor, Tensor, Tensor]]:
        """The group, each parameter with a gradient, and wide copies of both. It counts the parameter's step."""
        for group in self.param_groups:
            pairs = [(param, param.grad) for param in group["params"] if param.grad is not None]
            for param, grad in pairs:
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                yield group, param, state["exact"] if "exact" in state else widened(param), widened(grad)

    def store(self, param: Tensor, value: Tensor) -> None:
        """A 16-bit parameter is the rounded copy of a float32 one."""
        param.copy_(value)
        if value.dtype is not param.dtype:
            self.state[param]["exact"] = value

    def blend(self, param: Tensor, name: str, keep: float, added: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`state = keep * state + added`, which is returned before it is rounded for storage."""
        state = self.state[param]
        value = added.add(state[name], alpha=keep) if name in state else added.clone()
        state[name] = value.to(dtype or value.dtype)
        return value


class AdamW(_Plain):
    def __init__(self, params: Iterable[Any], moments_dtype: Any = None, **options: Any) -> None:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0, "bias_correction": True}
        super().__init__(params, **defaults | options)
        self.dtypes = moments_dtype if isinstance(moments_dtype, tuple) else (moments_dtype,) * 2

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, param, w, g in self.stepped():
            (beta1, beta2), t, lr = group["betas"], self.state[param]["step"], group["lr"]
            dtypes = (None, None) if param.dtype is torch.float64 else self.dtypes
            m = self.blend(param, "exp_avg", beta1, (1 - beta1) * g, dtypes[0])
            v = self.blend(param, "exp_avg_sq", beta2, (1 - beta2) * g * g, dtypes[1])
            rate = lr * math.sqrt(1 - beta2**t) / (1 - beta1**t) if group["bias_correction"] else lr
            self.store(
                param, (w * (1 - lr * group["weight_decay"])).addcdiv_(m, v.sqrt().add_(group["eps"]), value=-rate)
            )


class SGD(_Plain):
    def __init__(self, params: Iterable[Any], **options: Any) -> None:
        super().__init__(params, **{"momentum": 0, "weight_decay": 0, "dampening": 0, "nesterov": False} | options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, param, w, g in self.stepped():
            d = g + group["weight_decay"] * w
            if momentum := group["momentum"]:
                b = self.blend(param, "momentum_buffer", momentum, (1 - group["dampening"]) * d, w.dtype)
                d = d + momentum * b if group["nesterov"] else b
            self.store(param, w - group["lr"] * d)


class Adagrad(_Plain):
    def __init__(self, params: Iterable[Any], initial_accumulator_value: float = 0, **options: Any) -> None:
        super().__init__(params, **{"lr": 1e-2, "lr_decay": 0, "weight_decay": 0, "eps": 1e-10} | options)
        self.initial_sum = initial_accumulator_value

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, param, w, g in self.stepped():
            self.state[param].setdefault("sum", torch.full_like(w, self.initial_sum))
            d, rate = (
                g + group["weight_decay"] * w,
                group["lr"] / (1 + (self.state[param]["step"] - 1) * group["lr_decay"]),
            )
            self.store(param, w - rate * d / (self.blend(param, "sum", 1, d * d).sqrt() + group["eps"]))


class Lamb(_Plain):
    def __init__(self, params: Iterable[Any], **options: Any) -> None:
        defaults = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
        super().__init__(
            params, **defaults | {"grad_averaging": True, "max_grad_norm": 1.0, "use_lamb": False} | options
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        excess = (_norm(grads) / (self.defaults["max_grad_norm"] or math.inf)).clamp(min=1)
        for group, param, w, unclipped in self.stepped():
            (beta1, beta2), t, g = group["betas"], self.state[param]["step"], unclipped / excess
            m = self.blend(param, "exp_avg", beta1, (1 - beta1 if group["grad_averaging"] else 1) * g)
            v = self.blend(param, "exp_avg_sq", beta2, (1 - beta2) * g * g)
            first, second = (1 - beta1**t, 1 - beta2**t) if group["bias_correction"] else (1, 1)
            u = m / first / ((v / second).sqrt() + group["eps"]) + group["weight_decay"] * w
            w_norm, u_norm = _norm([w]), _norm([u])
            adapts = (group["weight_decay"] or group["use_lamb"]) and w_norm > 0 and u_norm > 0
            self.store(param, w - group["lr"] * (w_norm / u_norm if adapts else 1) * u)


class ResourceApplyMomentum(_Plain):
    def __init__(self, params: Iterable[Any], **options: Any) -> None:
        super().__init__(params, **{"momentum": 0, "weight_decay": 0} | options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, param, w, g in self.stepped():
            momentum = group["momentum"]
            added = g if self.state[param]["step"] == 1 or not momentum else -g
            self.store(param, w + (self.blend(param, "momentum_buffer", momentum, added) if momentum else added))


class Lars:
    def __init__(self, optimizer: Any, skip_mask: Sequence[bool], eeta: float = 0.001, eps: float = 1e-8) -> None:
        self.optim, self.skip_mask, self.eeta, self.eps = optimizer, skip_mask, eeta, eps

    @torch.no_grad()
    def step(self) -> None:
        for group in self.optim.param_groups:
            for param, applies in zip(group["params"], self.skip_mask, strict=False):
                if param.grad is not None:
                    w, g, decay = widened(param), widened(param.grad), group["weight_decay"]
                    w_norm, g_norm = _norm([w]), _norm([g])
                    trust = self.eeta * w_norm / (g_norm + decay * w_norm + self.eps) if w_norm and g_norm else 1
                    param.grad.copy_(group["lr"] * (trust * (g + decay * w) if applies else g))
        self.optim.step()


class ClipNorm:
    def __init__(self, parameters: Iterable[Tensor], max_norm: float) -> None:
        self.max_norm = max_norm

    @torch.no_grad()
    def clip_norm(self, parameters: Iterable[Tensor]) -> Tensor:
        grads = [param.grad for param in parameters if param.grad is not None]
        norm = _norm(grads)
        for grad in grads:
            grad.copy_(widened(grad) * (self.max_norm / (norm + 1e-6)).clamp(max=1))
        return norm.to(grads[0].dtype).reshape(1)


class EMA:
    def __init__(self, model: torch.nn.Module, decay: float = 0.9999, updates: int = 0) -> None:
        self.updated_ema = [tensor.clone() for tensor in model.state_dict().values()]
        self.exact = [widened(tensor).clone() if tensor.is_floating_point() else tensor for tensor in self.updated_ema]
        self.decay, self.updates = decay, updates

    def update(self, model: torch.nn.Module) -> None:
        self.updates += 1
        decay = self.decay * (1 - math.exp(-self.updates / 2000))
        for average, exact, x in zip(self.updated_ema, self.exact, model.state_dict().values(), strict=True):
            if average.is_floating_point():
                average.copy_(exact.copy_(decay * exact + (1 - decay) * widened(x)))
