from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet.optimizers import _adamw, _arguments, _callers, _checkpoint, _counts
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, with_gradients

__all__ = ["FusedAdamW"]


class FusedAdamW(FusedOptimizer):
    """Gaudi's AdamW. Unlike torch's, it adds `eps` before the bias correction.

    `moments_dtype` is one dtype or a tuple of two, for `exp_avg` and `exp_avg_sq`. An fp8 moment is stored scaled and
    rounded stochastically.
    """

    _attributes = ("moments_dtype",)
    _has_counters = True
    _saved_options: ClassVar[Group] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        moments_dtype: _adamw.MomentsDtype = None,
    ) -> None:
        _adamw.check_moments_dtype(moments_dtype)
        self.moments_dtype = moments_dtype
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def step(self, closure: Closure = None) -> Any:
        return self._step(closure)

    def _check_group(self, group: Group) -> None:
        _arguments.not_negative(group, "lr", "eps")
        _arguments.adam_settings(group)

    def _new_state(self, param: Tensor) -> State:
        return {"step": 0.0, **_adamw.new_moments(param, self.moments_dtype)}

    def _update(self, step: Step) -> None:
        updates = []
        for index, group in enumerate(self.param_groups):
            for rows in step.rows(*with_gradients(group), "exp_avg", self._new_state):
                settings = _arguments.adam_settings(group, _corrects_bias(group))
                updates.append(_adamw.Update(rows, settings, group["lr"], step.counts(index, group, rows)))
        _adamw.apply(updates)

    def _saved_count(self, count: float, group: Group, state: State) -> object:
        is_scaled = "exp_avg_scale" in state
        if (_corrects_bias(group) and not is_scaled) or _callers.wants_flat_state():
            return count
        return _counts.unreadable_by_torch(count, "an FP8 moments_dtype" if is_scaled else "bias_correction=False")

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _adamw.loaded_moments(param, saved, self.moments_dtype)

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        _checkpoint.check_decay_is_decoupled("FusedAdamW", group)
        group["bias_correction"] = _corrects_bias(saved)
        if (done := _counts.furthest(saved, states)) or "step" in group:
            group["step"] = done


def _corrects_bias(group: Group) -> bool:
    return bool(group.get("bias_correction", group.get("correct_bias", True)))  # the second is an older name
