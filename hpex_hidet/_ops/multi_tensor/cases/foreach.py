"""What torch has no optimizer for, written as a user after speed would: with `torch._foreach_*` and no host sync."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors))).float()


def _gradients(params: Sequence[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


class Lamb:
    def __init__(self, params: list[Tensor], lr: float) -> None:
        self.params, self.lr, self.steps = params, lr, 0
        self.m, self.v = ([torch.zeros_like(param) for param in params] for _ in range(2))

    def step(self, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-6, weight_decay: float = 0.01) -> None:
        self.steps += 1
        grads = _gradients(self.params)
        clipped = torch._foreach_div(grads, _norms(grads).norm().clamp(min=1))
        torch._foreach_lerp_(self.m, clipped, 1 - beta1)
        torch._foreach_mul_(self.v, beta2)
        torch._foreach_addcmul_(self.v, clipped, clipped, 1 - beta2)
        del clipped
        # The corrections are folded into scalars, which saves two passes.
        first, second = 1 - beta1**self.steps, math.sqrt(1 - beta2**self.steps)
        denominators = torch._foreach_sqrt(self.v)
        torch._foreach_add_(denominators, eps * second)
        directions = torch._foreach_mul(self.params, weight_decay)
        torch._foreach_addcdiv_(directions, self.m, denominators, second / first)
        w_norms, u_norms = _norms(self.params), _norms(directions)
        torch._foreach_mul_(directions, torch.where((w_norms > 0) & (u_norms > 0), w_norms / u_norms, 1).unbind())
        torch._foreach_add_(self.params, directions, alpha=-self.lr)


class Lars:
    """With the momentum step that follows it."""

    def __init__(self, params: list[Tensor], lr: float, momentum: float, weight_decay: float, eeta: float) -> None:
        self.params, self.lr, self.momentum, self.weight_decay, self.eeta = params, lr, momentum, weight_decay, eeta
        self.buffers: list[Tensor] = []

    def step(self, eps: float = 1e-8) -> None:
        grads = _gradients(self.params)
        w_norms, g_norms = _norms(self.params), _norms(grads)
        trust = self.eeta * w_norms / (g_norms + self.weight_decay * w_norms + eps)
        torch._foreach_add_(grads, self.params, alpha=self.weight_decay)
        torch._foreach_mul_(grads, (self.lr * torch.where((w_norms > 0) & (g_norms > 0), trust, 1)).unbind())
        if self.buffers:
            torch._foreach_mul_(self.buffers, self.momentum)
            torch._foreach_sub_(self.buffers, grads)
        else:
            self.buffers = [grad.clone() for grad in grads]
        torch._foreach_add_(self.params, self.buffers)


class ClipNorm:
    def __init__(self, parameters: Any, max_norm: float) -> None:
        self.max_norm = max_norm

    def clip_norm(self, parameters: list[Tensor]) -> Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, self.max_norm, foreach=True)


class EMA:
    def __init__(self, model: torch.nn.Module, decay: float, updates: int) -> None:
        self.updated_ema = [tensor.clone() for tensor in model.state_dict().values()]
        self.decay, self.updates = decay, updates

    def update(self, model: torch.nn.Module) -> None:
        self.updates += 1
        decay = self.decay * (1 - math.exp(-self.updates / 2000))
        torch._foreach_lerp_(self.updated_ema, list(model.state_dict().values()), 1 - decay)
