from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet.optimizers import _arguments, _checkpoint
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, columns, with_gradients

__all__ = ["FusedResourceApplyMomentum"]

_BUFFER = "momentum_buffer"


class FusedResourceApplyMomentum(FusedOptimizer):
    """The partner of `FusedLars`, whose gradients already hold the rate: `b = momentum * b - g`, then `w += b`.

    As on Gaudi, a group's first step, and every step without momentum, is `w += g`. `lr` and `weight_decay` are only
    there for `FusedLars` and schedulers to read, and `nesterov` has no effect.
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor, momentum: float = 0, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov})

    def step(self, closure: Closure = None) -> Any:
        return self._step(closure)

    def _check_group(self, group: Group) -> None:
        _arguments.not_negative(group, "lr", "momentum", "weight_decay")
        if group["nesterov"] and not group["momentum"]:
            raise ValueError(f"nesterov needs momentum, got {group['momentum']}")

    def _update(self, step: Step) -> None:
        batches, unbuffered = [], []
        for group in self.param_groups:
            params, grads = with_gradients(group)
            if params and (momentum := _arguments.number("momentum", group["momentum"])):
                is_first = self.state.get(params[0], {}).get(_BUFFER) is None
                if is_first:
                    capture.refuse("A first step", "it follows a rule of its own: take one step before capturing")
                settings = (
                    {"momentum": 0.0, "grad_sign": 1.0} if is_first else {"momentum": momentum, "grad_sign": -1.0}
                )
                states = step.states(params, _BUFFER, lambda param: {_BUFFER: torch.zeros_like(param)})
                batches.append(Batch("apply_momentum", [params, *columns(states, _BUFFER), grads], settings))
            else:
                batches.append(Batch("apply_gradient", [params, grads]))
                unbuffered += params
        multi_tensor.apply(batches)
        for param in unbuffered:
            self.state[param].setdefault(_BUFFER, None)

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _checkpoint.momentum_state(param, saved)
