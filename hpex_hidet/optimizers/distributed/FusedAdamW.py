from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, checks
from hpex_hidet.optimizers import _adamw, _arguments
from hpex_hidet.optimizers._counts import step_count
from hpex_hidet.optimizers._step import Group, State, Step

__all__ = ["FusedAdamW"]


class FusedAdamW:
    """The functional form of `optimizers.FusedAdamW`: `step` is handed the gradients, in place of `.grad`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        _allow_empty_param_list: bool = False,
        moments_dtype: _adamw.MomentsDtype = None,
    ) -> None:
        beta1, beta2 = _arguments.betas(betas)
        self.defaults: Group = {"lr": lr, "eps": eps, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay}
        _arguments.not_negative(self.defaults, "lr", "eps", "weight_decay")
        _adamw.check_moments_dtype(moments_dtype)
        if isinstance(params, Tensor):
            raise TypeError("params must be a list of tensors, got one tensor")
        params = params if isinstance(params, list) else list(params)
        if not params and not _allow_empty_param_list:
            raise ValueError("params must hold a tensor, got an empty list")
        for param in params:
            checks.is_tensor("each of params", param)
        self.param_group = {"params": params}
        self.state: dict[Tensor, State] = {}
        self.moments_dtype, self.amsgrad, self.maximize = moments_dtype, False, False

    def step_param(self, param: Tensor, grad: Tensor | None) -> None:
        raise RuntimeError("FusedAdamW steps all its parameters at once: call step(gradients)")

    @capture.never_traced
    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """One gradient or None for each parameter."""
        everything = self.param_group["params"]
        if len(gradients) != len(everything):
            raise ValueError(f"gradients must have one item a parameter, {len(everything)}, got {len(gradients)}")
        capture.refuse("distributed.FusedAdamW", "it counts its steps on the host")
        params = [param for param, grad in zip(everything, gradients, strict=True) if grad is not None]
        grads = [grad for grad in gradients if grad is not None]
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if not isinstance(grad, Tensor) or grad.shape != param.shape:  # which torch ensures only for `.grad`
                checks.is_tensor(f"the grad of tensor {number}", grad)
                checks.has_shape(f"the grad of tensor {number}", grad, param.shape)
        if not params:
            return
        step, defaults, updates = Step(self.state, {}, self._widened), self.defaults, []
        settings = _arguments.adam_settings(defaults | {"betas": (defaults["beta1"], defaults["beta2"])})
        for rows in step.rows(params, grads, "exp_avg", self._new_state):
            (counts,) = rows.columns("step")
            done = torch.tensor([step_count("step", count) for count in counts], dtype=torch.int32, device="cpu")
            done = done.to(params[0].device, non_blocking=True)
            updates.append(_adamw.Update(rows, settings, defaults["lr"], done))
            step.advanced += counts
        _adamw.apply(updates)
        step.commit()

    def _new_state(self, param: Tensor) -> State:
        step = torch.zeros((), dtype=torch.float32, device="cpu")
        return {"step": step, **_adamw.new_moments(param, self.moments_dtype)}

    def _widened(self, param: Tensor, state: State) -> State:
        return _adamw.loaded_moments(param, state, self.moments_dtype)
