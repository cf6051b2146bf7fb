"""Logits that are worked out only if someone reads them.

While a model runs with labels, its head gives a tensor with no values. It follows the steps that models take on the way
to a loss, such as scaling and flattening, and `cross_entropy` of it is the fused loss. Any other use computes it.
"""

import numbers
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hpex_hidet._ops._core import capture, memory
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.cross_entropy.fused import linear_loss
from hpex_hidet.integrations.transformers._modules import is_observed

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested"
_METHODS = "size dim numel __len__ __hash__ register_hook is_floating_point is_complex element_size"
_READ_NO_VALUES = {*_PROPERTIES.split(), *_METHODS.split()}


class _Thread(threading.local):
    head: nn.Module | None = None
    is_sharded = False


_thread = _Thread()


@contextmanager
def awaited_from(head: nn.Module | None, is_sharded: bool) -> Iterator[None]:
    """`is_sharded` says that the head's weight may be freed as soon as the model returns."""
    before = _thread.head, _thread.is_sharded
    _thread.head, _thread.is_sharded = head, is_sharded
    try:
        yield
    finally:
        _thread.head, _thread.is_sharded = before


def are_awaited_from(module: nn.Module) -> bool:
    if module is not _thread.head or is_observed(module):
        return False
    return not (capture.is_under_way() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


class _Inputs:
    """What the head was given. Its weights will change, so they are copied if the logits are still held by then."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.tensors: list[Any] = [x, weight, bias]
        self._versions = _versions(x, weight, bias)
        self._copies: list[Any] | None = None
        self.is_unread = True

    def are_unchanged(self) -> bool:
        return self._versions == _versions(*self.tensors) and memory.is_whole(self.tensors[1])

    def copy_weights(self) -> None:
        if self._copies is None and self.are_unchanged():
            weights = self.tensors[1:]
            self._copies = [w if w is None else w.detach().clone().requires_grad_(w.requires_grad) for w in weights]

    def as_they_were(self) -> list[Any]:
        self.is_unread = False
        if self._copies and self._versions[:1] == _versions(self.tensors[0]):
            copies, self._copies = self._copies, None
            return [self.tensors[0], *copies]
        if not self.are_unchanged():
            raise RuntimeError(
                "the logits of a patched model are computed when first read, and its head or last hidden state has "
                "since been changed in place. Read them first, as in `outputs.logits.clone()`"
            )
        return self.tensors


def _versions(*tensors: Any) -> list[int]:
    return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]


class _Formula(NamedTuple):
    """The logits are `z = scale * head(select(x))`, or with a cap `cap * tanh(z)`."""

    inputs: _Inputs
    dtype: torch.dtype
    select: tuple[Callable[[Tensor], Tensor], ...] = ()
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "_Formula":
        return self._replace(scale=self.scale * factor) if self.cap is None else self._replace(cap=self.cap * factor)

    def selecting(self, select: Callable[[Tensor], Tensor]) -> "_Formula":
        return self._replace(select=(*self.select, select))


class _Values:
    """They are computed with a graph of their own, which the placeholder's node differentiates."""

    def __init__(self, step: Callable[..., Tensor], operands: Callable[[], list[Any]]) -> None:
        self._step, self._operands = step, operands
        self._is_inference = torch.is_inference_mode_enabled()
        self.has_gradient = torch.is_grad_enabled()
        self.result: Tensor | None = None

    def get(self) -> Tensor:
        operands = self._operands() if self.result is None else []
        if self.result is None:  # reading the operands may have read these too
            with (
                torch.inference_mode(self._is_inference),
                torch.set_grad_enabled(self.has_gradient),
                torch._C._DisableAutocast(),
            ):
                self.leaves = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in operands]
                self.result = self._step(*self.leaves)
            del self._step, self._operands
        return self.result


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: _Values, like: Tensor, device: torch.device, *operands: Tensor | None) -> Tensor:
        ctx.values = values
        return Tensor._make_wrapper_subclass(_Logits, like.shape, like.stride(), dtype=like.dtype, device=device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, needs = ctx.values.get(), ctx.needs_input_grad[3:]
        leaves = [leaf for leaf, is_needed in zip(ctx.values.leaves, needs, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(result, leaves, grad, retain_graph=True))
        return None, None, None, *(next(grads) if is_needed else None for is_needed in needs)


class _Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: "_Logits") -> Tensor:
        return logits.own_values.get().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Logits(Tensor):
    own_values: _Values
    formula: _Formula
    like: Tensor
    """On the meta device."""
    followers: "list[weakref.ref[_Logits]]"
    plain: Tensor | None

    @staticmethod
    def new_one(values: _Values, formula: _Formula, like: Tensor, *operands: Any) -> "_Logits":
        with torch._C.DisableTorchFunctionSubclass():
            logits = _Placeholder.apply(values, like, operands[0].device, *operands)
        logits.own_values, logits.formula, logits.like, logits.followers, logits.plain = values, formula, like, [], None
        return logits

    def read(self) -> Tensor:
        """The same ordinary tensor each time, so that a change in place lasts."""
        self.own_values.get()
        if self.plain is None:
            with (
                torch._C.DisableTorchFunctionSubclass(),
                torch.inference_mode(self.is_inference()),
                torch.set_grad_enabled(self.requires_grad),
            ):
                self.plain = _Reading.apply(self)
            for follower in self.followers:  # before anyone can change what they follow
                if (logits := follower()) is not None:
                    logits.read()
        return self.plain

    def followed_by(self, step: Callable[[Tensor], Tensor], formula: _Formula) -> "_Logits":
        if (like := step(self.like)) is self.like:
            return self
        follower = self.new_one(_Values(step, lambda: [self.read()]), formula, like, self)
        self.followers.append(weakref.ref(follower))
        return follower

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], _Logits) and args[0].plain is None:
            name = getattr(function, "__name__", "")
            if (function.__self__.__name__ if name == "__get__" else name) in _READ_NO_VALUES:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if (result := _without_values(function, *args, **kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(_Logits, _Logits.read, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that never asks `__torch_function__`, such as TorchScript."""
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):
            args, kwargs = tree_map_only(_Logits, lambda logits: logits.own_values.get().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


def _is_factor(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < torch.inf


def _keeps_whole_rows(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    return parts[-1] in (slice(None), Ellipsis) or (len(parts) < rank and Ellipsis not in parts)


def _next_formula(logits: _Logits, name: str, step: Callable[[Tensor], Tensor], arguments: tuple[Any, ...]) -> Any:
    """None for a step that the fused loss cannot take."""
    formula, like = logits.formula, logits.like
    if (
        name in ("mul", "__mul__", "__rmul__", "div", "__truediv__")
        and len(arguments) == 1
        and _is_factor(arguments[0])
    ):
        return formula.times(arguments[0] if "mul" in name else 1 / arguments[0])
    if name == "tanh" and formula.cap is None:
        return formula._replace(cap=1.0)
    if name == "__getitem__" and _keeps_whole_rows(arguments[0], like.dim()):
        return formula.selecting(step)
    if name in ("float", "contiguous") or (name == "to" and arguments in ((torch.float32,), (like.dtype,))):
        return formula
    if name in ("view", "reshape", "flatten") and not any(isinstance(one, torch.dtype) for one in arguments):
        shape = step(like).shape
        if shape[-1:] == like.shape[-1:]:
            return formula.selecting(lambda x: x.reshape(*shape[:-1], x.shape[-1]))
    return None


def _without_values(function: Any, logits: _Logits, /, *arguments: Any, **keywords: Any) -> Tensor | None:
    name = getattr(function, "__name__", "")
    if function is nn.functional.cross_entropy:
        return _fused_loss(logits, *arguments, **keywords)
    if name == "to" and not keywords and arguments == (logits.device,):
        return logits
    if keywords or any(isinstance(argument, Tensor) for argument in arguments):
        return None

    def step(tensor: Tensor) -> Tensor:
        return function(tensor, *arguments)

    formula = _next_formula(logits, name, step, arguments)
    return formula and logits.followed_by(step, formula)


def _before_backward(inputs: "weakref.ref[_Inputs]", grads: object) -> None:
    if (held := inputs()) and held.is_unread and held.tensors[1].requires_grad:
        held.copy_weights()


def _fused_loss(logits: _Logits, target: Any, ignore_index: int = -100, reduction: str = "mean", **options: Any) -> Any:
    formula = logits.formula
    has_options = any(value is not None and not (isinstance(value, float) and value == 0) for value in options.values())
    if has_options or logits.dim() != 2 or target.dtype is not torch.int64 or target.shape != logits.shape[:1]:
        return None
    if not formula.inputs.are_unchanged() or (torch.is_grad_enabled() and not logits.own_values.has_gradient):
        return None
    x, weight, bias = formula.inputs.tensors
    for select in formula.select:
        x = select(x)
    scale = formula.scale * (formula.cap or 1.0)
    is_lowered = formula.dtype is not torch.float32 and {x.dtype, weight.dtype} != {formula.dtype}
    with torch.autocast(x.device.type, formula.dtype if is_lowered else None, enabled=is_lowered):
        settings: dict[str, Any] = dict(
            ignore_index=ignore_index, reduction=reduction, scale=scale, softcap=formula.cap
        )
        loss = linear_loss(x, weight, bias, target, **settings, fastest=True)
    if loss.grad_fn:  # no training loop changes a weight before its gradient is known
        loss.grad_fn.register_prehook(partial(_before_backward, weakref.ref(formula.inputs)))
    return loss if autocast_dtype(x) else loss.to(logits.dtype)


def deferred(
    product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Stands for `product(x, weight, bias, dtype)`, unless the logits take less memory than the copy that it needs."""
    inputs, is_training = _Inputs(x, weight, bias), torch.is_grad_enabled() and x.requires_grad
    if _thread.is_sharded or not is_training:  # no backward pass will come first to tell of a change
        if x.numel() < x.shape[-1] ** 2:
            return product(x, weight, bias, dtype)
        inputs.copy_weights()
    like = torch.empty((*x.shape[:-1], len(weight)), dtype=dtype, device="meta")
    values = _Values(lambda *leaves: product(*leaves, dtype), inputs.as_they_were)
    return _Logits.new_one(values, _Formula(inputs, dtype), like, x, weight, bias)
