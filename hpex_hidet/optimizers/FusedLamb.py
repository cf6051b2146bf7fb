import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.multi_tensor import Batch, shards
from hpex_hidet.optimizers import _arguments, _callers, _checkpoint, _counts
from hpex_hidet.optimizers._base import Closure, FusedOptimizer
from hpex_hidet.optimizers._step import Group, Rows, State, Step, wide_zeros, with_gradients

__all__ = ["FusedLamb"]

_MOMENTS = "exp_avg", "exp_avg_sq"


def _new_state(param: Tensor) -> State:
    return {"step": 0.0, **{name: wide_zeros(param) for name in _MOMENTS}}


def _descent(rows: Rows, moments: Batch, squares: Tensor) -> Batch:
    m, v, params, _ = moments.columns
    return rows.without_loss(moments._replace(rule="lamb", columns=[params, m, v], given=squares))


class FusedLamb(FusedOptimizer):
    """LAMB, after clipping the gradients of all groups to `max_grad_norm`. `.grad` itself is left alone.

    The trust ratio applies to groups with weight decay, or with `use_lamb` to all. `adam_w_mode` and `fused` have no
    effect, as on Gaudi, and nor has `dtype`: norms are taken in float32.
    """

    _attributes = ("adam_w_mode", "set_grad_none", "use_lamb", "dtype")
    _has_counters = True
    _whole: Callable[[], Optimizer | None] | None = None
    """The optimizer of all ranks' parameters, if this one has only a part of them."""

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
        if whole := _callers.sharding_optimizer():
            self._whole = weakref.ref(whole)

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
        adapts = self.use_lamb or any(group["weight_decay"] for group in self.param_groups)
        if adapts or self.defaults["max_grad_norm"] is not None:
            shards.refuse_flat_parts("FusedLamb", (param for group in self.param_groups for param in group["params"]))
        whole = (self._whole and self._whole()) or self
        squares = self._gradient_squares([grad for group in whole.param_groups for grad in with_gradients(group)[1]])
        parts, batches = [], []
        for index, group in enumerate(self.param_groups):
            step.counter(index, group, squares.device)  # even without gradients
            for rows in step.rows(*with_gradients(group), "exp_avg", _new_state):
                tensors, done = [*rows.columns(*_MOMENTS), rows.params, rows.grads], step.counts(index, group, rows)
                parts.append(rows)
                batches.append(Batch("lamb_moments", tensors, self._settings(group), group["lr"], done, squares))
        # The second pass must not fail once the first has changed the moments, and only it writes the parameters.
        with torch._C.DisableTorchFunction():  # a graph's tape takes `data_ptr` for a sign of a launch that it missed
            addresses = [param.data_ptr() for rows in parts for param in rows.params]
        if step.is_first or len(set(addresses)) < len(addresses):
            with multi_tensor.rehearsal():
                multi_tensor.apply(list(map(_descent, parts, batches, [squares.new_empty(1, 2)] * len(parts))))
        multi_tensor.apply(list(map(_descent, parts, batches, multi_tensor.measure(batches))))

    def _saved_count(self, count: float, group: Group, state: State) -> object:
        return _counts.for_a_template(count, group, at_start=1)  # torch takes a step to make the state

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        return _checkpoint.wide_tensors(param, saved, *_MOMENTS)

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        _checkpoint.check_decay_is_decoupled("FusedLamb", group)
        if (done := _counts.furthest(saved, states)) or "step" in group:
            group["step"] = done

    def _finish_loading(self) -> None:
        super()._finish_loading()
        if len(limits := {group["max_grad_norm"] for group in self.param_groups}) == 1:
            self.defaults["max_grad_norm"] = limits.pop()  # which is the one that a step reads
