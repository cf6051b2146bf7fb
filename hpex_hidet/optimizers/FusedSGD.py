from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet.optimizers import _arguments, _checkpoint
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, columns, with_gradients

__all__ = ["FusedSGD"]


def _new_state(param: Tensor) -> State:
    return {"momentum_buffer": torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))}


class FusedSGD(FusedOptimizer):
    """SGD with momentum. Unlike torch's, `weight_decay` comes before `dampening`, and the buffer starts at zero.

    The buffer is float32, unless its parameter already has a gradient here: then it has the parameter's dtype.
    """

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
                self.state[param]["momentum_buffer"] = torch.zeros_like(param)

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
                buffers = columns(step.states(params, "momentum_buffer", _new_state), "momentum_buffer")
                rule = "sgd_nesterov" if group["nesterov"] else "sgd_momentum"
                batches.append(Batch(rule, [params, *buffers, grads], settings, group["lr"]))
            else:
                batches.append(Batch("sgd", [params, grads], settings, group["lr"]))
        multi_tensor.apply(batches)

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _checkpoint.momentum_state(param, saved)
