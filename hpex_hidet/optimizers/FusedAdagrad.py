from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet._runtime import sides
from hpex_hidet.optimizers import _arguments, _checkpoint, _counts
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, new_remainder, wide_dtype, with_gradients

__all__ = ["FusedAdagrad"]


def _new_state(group: Group, param: Tensor) -> State:
    start = torch.full_like(param, float(group["initial_accumulator_value"]), dtype=wide_dtype(param))
    return {"step": 0.0, "sum": start, **new_remainder(param)}


def _add_tensors(group: Group, params: Sequence[Tensor], steps_done: int) -> None:
    """Gaudi's layout has both. The rate is `lr`, so that schedulers work, and each parameter has its own count."""
    device = params[0].device if params else "cpu"
    group["lr_t"] = torch.full((1,), float(group["lr"]), dtype=torch.float32, device=device)
    group["step_t"] = torch.full((1,), steps_done, dtype=torch.int32, device=device)


class FusedAdagrad(FusedOptimizer):
    """Torch's Adagrad, which also counts each group's steps in `group["step_t"]`."""

    _has_counters = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"initial_accumulator_value": initial_accumulator_value})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        _add_tensors(param_group, param_group["params"], steps_done=0)
        for param in param_group["params"]:
            self.state[param] = _new_state(param_group, param)

    def step(self, closure: Closure = None) -> None:  # type: ignore[override]
        self._step(closure)

    def _check_group(self, group: Group) -> None:
        _arguments.not_negative(group, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def _update(self, step: Step) -> None:
        batches = []
        for index, group in enumerate(self.param_groups):
            params, grads = with_gradients(group)
            if params and not sides.is_same(group["step_t"].device, params[0].device):
                with capture.only_once("A first step", "step_t must move to the device: take a step before capturing"):
                    group["step_t"] = group["step_t"].to(params[0].device)
            settings = _arguments.numbers(group, "lr_decay", "weight_decay", "eps")
            for rows in step.rows(params, grads, "sum", partial(_new_state, group)):
                tensors, done = [rows.params, *rows.columns("sum"), rows.grads], step.counts(index, group, rows)
                batches.append(rows.without_loss(Batch("adagrad", tensors, settings, group["lr"], done)))
            step.advanced.append(group["step_t"])
        multi_tensor.apply(batches)

    def _saved_count(self, count: float, group: Group, state: State) -> object:
        return _counts.for_a_template(count, group, at_start=0)

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _checkpoint.wide_tensors(param, saved, "sum")

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        _add_tensors(group, saved["params"], _counts.furthest(saved, states))
