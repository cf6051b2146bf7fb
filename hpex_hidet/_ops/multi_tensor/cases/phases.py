"""LAMB as a Gaudi program would build it from the three operators."""

import torch
from torch import Tensor

from hpex_hidet.gaudi._operators import lamb


class PhasedLamb:
    def __init__(
        self,
        params: list[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        self.params, self.steps, self.max_grad_norm = params, 0, max_grad_norm
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self.m, self.v, self.directions = ([torch.zeros_like(param) for param in params] for _ in range(3))
        self.w_norms, self.u_norms = ([p.new_empty(1, dtype=torch.float32) for p in params] for _ in range(2))
        self.neg_step = torch.tensor(-lr, device=params[0].device)

    def step(self) -> None:
        self.steps += 1
        grads, decay = [param.grad for param in self.params if param.grad is not None], self.weight_decay
        divisor = lamb.optimizer_lamb_fused_norm(grads, self.max_grad_norm)
        first, second = (1 - beta**self.steps for beta in self.betas)
        lists = grads, self.params, self.m, self.v, self.w_norms, self.u_norms, self.directions
        lamb.optimizer_lamb_phase1(*lists, divisor, True, *self.betas, self.eps, first, second, decay)
        lamb.optimizer_lamb_phase2(
            self.params, self.u_norms, self.w_norms, self.directions, self.neg_step, decay, use_lamb=False
        )
