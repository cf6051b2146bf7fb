from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet.optimizers import _arguments, _checkpoint
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, wide_zeros, with_gradients

__all__ = ["FusedResourceApplyMomentum"]

_BUFFER = "momentum_buffer"


def _new_state(param: Tensor) -> State:
    return {_BUFFER: wide_zeros(param)}


class FusedResourceApplyMomentum(FusedOptimizer):
    """The partner of `FusedLars`, whose gradients already hold the rate: `b = momentum * b - g`, then `w += b`.

    As on Gaudi, a parameter's first step, and every step without momentum, is `w += g`. `lr` and `weight_decay` are
    only there for `FusedLars` and schedulers to read, and `nesterov` has no effect.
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

    def _with_momentum(self, step: Step, group: Group, momentum: float) -> list[Batch]:
        batches = []
        for rows in step.rows(*with_gradients(group), _BUFFER, _new_state):
            is_first = [self.state.get(param, {}).get(_BUFFER) is None for param in rows.params]
            if any(is_first):
                capture.refuse("A first step", "it follows a rule of its own: take one step before capturing")
            for first in sorted(set(is_first)):
                part = rows.only([number for number, found in enumerate(is_first) if found is first])
                settings = {"momentum": 0.0, "grad_sign": 1.0} if first else {"momentum": momentum, "grad_sign": -1.0}
                tensors = [part.params, *part.columns(_BUFFER), part.grads]
                batches.append(part.without_loss(Batch("apply_momentum", tensors, settings)))
        return batches

    def _update(self, step: Step) -> None:
        batches = []
        for group in self.param_groups:
            if momentum := _arguments.number("momentum", group["momentum"]):
                batches += self._with_momentum(step, group, momentum)
                continue
            for rows in step.rows(*with_gradients(group)):
                batches.append(rows.without_loss(Batch("apply_gradient", [rows.params, rows.grads])))
                for param, state in zip(rows.params, rows.states, strict=True):
                    if _BUFFER not in state:
                        step.set_later(param, _BUFFER, None)
        multi_tensor.apply(batches)

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _checkpoint.momentum_state(param, saved)

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        if "dampening" in saved:
            raise ValueError("the state dict has dampening, so it is one of SGD, whose buffer has the other sign")
