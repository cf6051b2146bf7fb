import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet.optimizers import _arguments, _checkpoint
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, State, Step, columns, with_gradients

__all__ = ["FusedLamb"]

_MOMENTS = "exp_avg", "exp_avg_sq"


def _new_state(param: Tensor) -> State:
    return {name: torch.zeros_like(param) for name in _MOMENTS}


def _descent(moments: Batch, squares: Tensor) -> Batch:
    m, v, params, _ = moments.columns
    return moments._replace(rule="lamb", columns=[params, m, v], given=squares)


class FusedLamb(FusedOptimizer):
    """LAMB, after clipping the gradients of all groups to `max_grad_norm`. `.grad` itself is left alone.

    The trust ratio applies to groups with weight decay, or with `use_lamb` to all. `adam_w_mode` and `fused` have no
    effect, as on Gaudi, and nor has `dtype`: norms are taken in float32.
    """

    _attributes = ("adam_w_mode", "set_grad_none", "use_lamb", "dtype")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_lamb: bool = False,
        fused: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLamb has no AMSGrad variant, so amsgrad must be False")
        if max_grad_norm is not None and not checks.real_number("max_grad_norm", max_grad_norm) > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, got {max_grad_norm}")
        self.adam_w_mode, self.set_grad_none, self.use_lamb, self.dtype = adam_w_mode, set_grad_none, use_lamb, dtype
        defaults: Group = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gaudi's takes no argument, and sets gradients to None whatever `set_grad_none` is."""
        super().zero_grad(set_to_none)

    def step(self, closure: Closure = None) -> None:  # type: ignore[override]
        self._step(closure)

    def _check_group(self, group: Group) -> None:
        _arguments.number("lr", group["lr"])
        _arguments.adam_settings(group)

    def _settings(self, group: Group) -> dict[str, float]:
        settings, limit = _arguments.adam_settings(group, group["bias_correction"]), self.defaults["max_grad_norm"]
        return settings | {
            "rest1": settings["rest1"] if group["grad_averaging"] else 1.0,
            "max_grad_norm": math.inf if limit is None else limit,
            "adapts": float(bool(settings["weight_decay"] or self.use_lamb)),
        }

    def _gradient_squares(self, grads: Sequence[Tensor]) -> Tensor:
        if self.defaults["max_grad_norm"] is None:
            return torch.zeros(1, 1, dtype=torch.float32, device=grads[0].device if grads else "cpu")
        if not grads:
            raise RuntimeError("FusedLamb clips by the norm of the gradients, but no parameter has one")
        return multi_tensor.sum_of_squares(grads)

    def _update(self, step: Step) -> None:
        stepped = [with_gradients(group) for group in self.param_groups]
        squares, batches = self._gradient_squares([grad for _, grads in stepped for grad in grads]), []
        for index, (group, (params, grads)) in enumerate(zip(self.param_groups, stepped, strict=True)):
            done = step.count(index, group, squares.device)  # even without gradients
            if params:
                tensors = [*columns(step.states(params, "exp_avg", _new_state), *_MOMENTS), params, grads]
                batches.append(Batch("lamb_moments", tensors, self._settings(group), group["lr"], done, squares))
        # The second pass must not fail once the first has changed the moments, and only it writes the parameters.
        with torch._C.DisableTorchFunction():  # a graph's tape takes `data_ptr` for a sign of a launch that it missed
            addresses = [param.data_ptr() for params, _ in stepped for param in params]
        if batches and (step.is_first or len(set(addresses)) < len(addresses)):
            multi_tensor.rehearse([_descent(batch, squares.new_empty(1, 2)) for batch in batches])
        multi_tensor.apply(list(map(_descent, batches, multi_tensor.measure(batches))))

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return {name: _checkpoint.tensor_like(param, saved, name) for name in _MOMENTS}

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        if (done := _checkpoint.steps_done(saved, "step", states)) or "step" in group:
            group["step"] = done
