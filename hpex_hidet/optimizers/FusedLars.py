from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops.multi_tensor import Batch, shards
from hpex_hidet.optimizers import _arguments
from hpex_hidet.optimizers._base import Closure, FusedOptimizer, check_rates_for_capture
from hpex_hidet.optimizers._step import Group, with_gradients

__all__ = ["FusedLars"]

_CHECKPOINT_HOOKS = [f"_optimizer_{load}state_dict_{when}_hooks" for load in ("", "load_") for when in ("pre", "post")]


def _of_wrapped(name: str) -> Any:
    """Not a copy, as loading a checkpoint replaces the wrapped optimizer's."""
    return property(lambda self: getattr(self.optim, name), lambda self, value: setattr(self.optim, name, value))


def _check_mask(skip_mask: Any, group: Group) -> None:
    if not hasattr(skip_mask, "__len__"):
        raise TypeError(f"skip_mask must be a list of booleans, got {type(skip_mask).__name__}")
    if len(skip_mask) < len(group["params"]):
        raise ValueError(f"skip_mask must cover a group of {len(group['params'])} parameters, got {len(skip_mask)}")


@contextmanager
def _restored_on_error(grads: Sequence[Tensor]) -> Iterator[None]:
    copies = [grad.detach().clone() for grad in grads]
    try:
        yield
    except BaseException:
        for grad, copy in zip(grads, copies, strict=True):
            grad.detach().copy_(copy)
        raise


@contextmanager
def _in_float32(grads: Sequence[Tensor]) -> Iterator[None]:
    """Gives the gradients wider memory for a while. A LARS step is often too small for float16."""
    memories = [grad.data for grad in grads]
    try:
        for grad in grads:
            grad.data = grad.detach().float()
        yield
        for grad, memory in zip(grads, memories, strict=True):
            memory.copy_(grad.detach())
    finally:
        for grad, memory in zip(grads, memories, strict=True):
            grad.data = memory


class FusedLars(Optimizer):
    """Replaces each gradient with its LARS step, rate included, and then steps `optimizer` without weight decay.

    LARS is applied where `skip_mask` is true, despite the name. Elsewhere the gradient is only multiplied by `lr`.
    Every group indexes the mask from 0. The intended `optimizer` is `FusedResourceApplyMomentum`.
    """

    defaults, param_groups, state = _of_wrapped("defaults"), _of_wrapped("param_groups"), _of_wrapped("state")

    def __init__(self, optimizer: Optimizer, skip_mask: Sequence[bool], eeta: float = 0.001, eps: float = 1e-8) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
        own = {"skip_mask": skip_mask, "eeta": checks.real_number("eeta", eeta), "eps": checks.real_number("eps", eps)}
        for group in optimizer.param_groups:
            _check_mask(group.get("skip_mask", skip_mask), group)
        optimizer.defaults.update(own)
        for group in optimizer.param_groups:
            group.update(own | group)
        self.__setstate__({"optim": optimizer})

    def __getstate__(self) -> dict[str, Any]:
        return {"optim": self.optim}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optim: Optimizer = state["optim"]
        super().__setstate__({name: getattr(self.optim, name) for name in _CHECKPOINT_HOOKS})

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.optim.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def _batches(self, group: Group) -> list[Batch]:
        group = {"weight_decay": 0.0} | self.defaults | group
        _check_mask(group["skip_mask"], group)
        settings = _arguments.numbers(group, "weight_decay", "eeta", "eps")
        rows: dict[str, list[Any]] = {}
        for param, applies in zip(group["params"], group["skip_mask"], strict=False):
            if (grad := param.grad) is not None:
                rows.setdefault("lars" if applies else "lars_skipped", []).append((grad, param))
        return [Batch(rule, list(zip(*pairs, strict=True)), settings, group["lr"]) for rule, pairs in rows.items()]

    def _rewrite_gradients(self) -> None:
        batches = [batch for group in self.param_groups for batch in self._batches(group)]
        applied = [batch for batch in batches if batch.rule == "lars"]
        squares = iter(multi_tensor.measure([Batch("lars_squares", batch.columns[::-1]) for batch in applied]))
        multi_tensor.apply(
            [batch._replace(given=next(squares)) if batch.rule == "lars" else batch for batch in batches]
        )

    @capture.never_traced
    def step(self, closure: Closure = None) -> None:  # type: ignore[override]
        """Gaudi's takes no closure, but accelerate and torch's distributed checkpoints always pass one."""
        if closure is not None:
            with torch.enable_grad():
                closure()
        check_rates_for_capture(self.param_groups)
        shards.refuse_flat_parts("FusedLars", (param for group in self.param_groups for param in group["params"]))
        grads = [grad for group in self.param_groups for grad in with_gradients(group)[1]]
        if isinstance(self.optim, FusedOptimizer):
            with _in_float32([grad for grad in grads if grad.dtype is torch.float16 and type(grad) is Tensor]):
                self.optim._rehearse()
                self._step_with_lars()
        else:  # it cannot say beforehand whether it will refuse
            with _restored_on_error([grad for grad in grads if grad.layout is torch.strided]):
                self._step_with_lars()

    def _step_with_lars(self) -> None:
        with torch.no_grad():
            self._rewrite_gradients()
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
