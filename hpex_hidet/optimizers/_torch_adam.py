"""Torch's Adam and AdamW on our kernels. Their constructors are torch's own."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet.optimizers import _arguments, _checkpoint, _counts
from hpex_hidet.optimizers._base import FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, wide_zeros, with_gradients

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def _counter(param: Tensor, steps_done: int) -> Tensor:
    return torch.full((), steps_done, dtype=torch.float32, device=param.device)


def _new_state(moments: tuple[str, ...], param: Tensor) -> State:
    return {"step": _counter(param, 0), **{name: wide_zeros(param) for name in moments}}


def _settings(group: Group) -> dict[str, float]:
    settings = _arguments.adam_settings(group) | {"grad_sign": -1.0 if group["maximize"] else 1.0, "l2": 0.0}
    if not group["decoupled_weight_decay"]:
        settings["l2"], settings["weight_decay"] = settings["weight_decay"], 0.0
    return settings


class TorchAdam(FusedOptimizer):
    # With `fused=True` torch would set this, and GradScaler would then leave unscaling and skipping to `step`.
    _step_supports_amp_scaling = property(lambda self: False, lambda self, value: None)

    def _check_group(self, group: Group) -> None:
        _arguments.not_negative(group, "lr", "eps", "weight_decay")
        _arguments.adam_settings(group)
        if group["differentiable"]:
            raise ValueError("differentiable must be False: a fused step has no gradient")

    def _update(self, step: Step) -> None:
        batches = []
        for group in self.param_groups:
            rule, moments = ("amsgrad", _MOMENTS) if group["amsgrad"] else ("adam", _MOMENTS[:2])
            for rows in step.rows(*with_gradients(group), "exp_avg", partial(_new_state, moments)):
                if group["amsgrad"] and not all(_MOMENTS[2] in state for state in rows.states):
                    raise ValueError("amsgrad must be on from the first step, but the state has no max_exp_avg_sq")
                tensors, (steps,) = [rows.params, *rows.columns(*moments), rows.grads], rows.columns("step")
                if any(map(Tensor.is_complex, rows.params)):
                    tensors = [[torch.view_as_real(t) if t.is_complex() else t for t in column] for column in tensors]
                batches.append(rows.without_loss(Batch(rule, [*tensors, steps], _settings(group), group["lr"])))
                step.advanced += steps
        multi_tensor.apply(batches)

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        state = _checkpoint.wide_tensors(param, saved, *(_MOMENTS if _MOMENTS[2] in saved else _MOMENTS[:2]))
        return {"step": _counter(param, _counts.step_count("step", _checkpoint.entry(saved, "step"))), **state}

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        if any(
            _counts.of_parameter(state, saved) != _counts.step_count("step", state["step"]) for state in states if state
        ):
            raise ValueError("the state dict counts steps by group: load it into FusedAdamW, and save it again")
        if "bias_correction" in saved and "decoupled_weight_decay" not in saved:  # as in FusedAdamW's
            group["decoupled_weight_decay"] = True
        if isinstance(self, torch.optim.AdamW):
            _checkpoint.check_decay_is_decoupled("AdamW", group)
