from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet.optimizers import _arguments, _checkpoint
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, new_remainder, wide_zeros, with_gradients

__all__ = ["FusedSGD"]


def _new_state(param: Tensor) -> State:
    return {"momentum_buffer": wide_zeros(param)}


class FusedSGD(FusedOptimizer):
    """SGD with momentum. Unlike torch's, `weight_decay` comes before `dampening`, and the buffer starts at zero."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        weight_decay: float = 0,
        dampening: float = 0,
        nesterov: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "dampening": dampening}
        super().__init__(params, defaults | {"nesterov": nesterov})
        for group in self.param_groups:
            for param in with_gradients(group)[0] if group["momentum"] else ():
                self.state[param] = _new_state(param) | new_remainder(param)

    def step(self, closure: Closure = None) -> Any:
        return self._step(closure)

    def _check_group(self, group: Group) -> None:
        _arguments.not_negative(group, "lr", "momentum", "weight_decay", "dampening")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(f"nesterov needs momentum and no dampening, got {group['momentum']}, {group['dampening']}")

    def _update(self, step: Step) -> None:
        batches = []
        for group in self.param_groups:
            params, grads = with_gradients(group)
            settings = _arguments.numbers(group, "weight_decay", "momentum", "dampening")
            settings["undamped"] = 1 - settings["dampening"]
            if settings["momentum"]:
                rule = "sgd_nesterov" if group["nesterov"] else "sgd_momentum"
                for rows in step.rows(params, grads, "momentum_buffer", _new_state):
                    tensors = [rows.params, *rows.columns("momentum_buffer"), rows.grads]
                    batches.append(rows.without_loss(Batch(rule, tensors, settings, group["lr"])))
            else:
                for rows in step.rows(params, grads):
                    batches.append(rows.without_loss(Batch("sgd", [rows.params, rows.grads], settings, group["lr"])))
        multi_tensor.apply(batches)

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _checkpoint.momentum_state(param, saved)

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        if "dampening" not in saved and any(state.get("momentum_buffer") is not None for state in states):
            raise ValueError("the state dict must be one of SGD, which has dampening; another's buffer differs")
