"""Logits that are worked out only if someone reads them.

While a model runs with labels, its head gives a tensor with no values. It follows the steps that models take on the way
to a loss, such as scaling and flattening, and `cross_entropy` of it is the fused loss. Any other use computes it, and
once the model has returned so does all but a change of dtype.
"""

import numbers
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import unserializable_hook

from hpex_hidet._ops._core import capture, memory
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.autograd import first_derivative
from hpex_hidet._ops.cross_entropy.fused import linear_loss
from hpex_hidet.integrations.transformers._modules import is_observed

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested"
_METHODS = "size dim numel __len__ __hash__ register_hook is_floating_point is_complex element_size"
_READ_NO_VALUES = {*_PROPERTIES.split(), *_METHODS.split()}
_CONVERSIONS = "float", "to", "contiguous"  # accelerate widens all that a model returns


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
    """What the head was given. Its weights will change, so all is copied if the logits are still held by then."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.tensors: list[Any] = [x, weight, bias]
        self._versions = _versions(x, weight, bias)
        self._aliases = _leaves(self.tensors)  # which keep their memory when `model.to` gives the weights another
        self._copies: list[Any] | None = None
        self._is_unread = True

    def are_unchanged(self) -> bool:
        return self._versions == _versions(*self.tensors) and memory.is_whole(self._aliases[1])

    def copy(self) -> None:
        if self._is_unread and self._copies is None and self.are_unchanged():
            self._copies = _leaves(self._aliases, Tensor.clone)

    def copy_at_next_gradient(self) -> None:
        """No training loop changes a weight before it has a gradient, be it from this call or from a later one."""
        inputs = weakref.ref(self)

        def hook(grad: Tensor) -> None:
            if held := inputs():
                held.copy()

        unserializable_hook(hook)
        for weight in self.tensors[1:]:
            if weight is not None and weight.requires_grad:
                weakref.finalize(self, weight.register_hook(hook).remove)

    def as_they_were(self) -> list[Any]:
        if not (self._copies or self.are_unchanged()):
            raise RuntimeError(
                "the logits of a patched model are computed when first read, and its head or last hidden state has "
                "since been changed in place. Read them first, as in `outputs.logits.clone()`"
            )
        copies, self._copies, self._is_unread = self._copies, None, False
        return copies or self._aliases


def _leaves(tensors: list[Any], step: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> list[Any]:
    return [x if x is None else step(x.detach()).requires_grad_(x.requires_grad) for x in tensors]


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
                self.leaves = _leaves(operands)
                self.result = self._step(*self.leaves)
            del self._step, self._operands
        return self.result


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: _Values, like: Tensor, device: torch.device, *operands: Tensor | None) -> Tensor:
        ctx.values = values
        logits = Tensor._make_wrapper_subclass(_Logits, like.shape, like.stride(), dtype=like.dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(logits)  # or C++ that asks nobody would read from address 0
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, needs = ctx.values.get(), ctx.needs_input_grad[3:]
        leaves = [leaf for leaf, is_needed in zip(ctx.values.leaves, needs, strict=True) if is_needed]
        grads = iter(first_derivative(partial(torch.autograd.grad, result, leaves, retain_graph=True), grad))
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

    def hpex_hidet_beside(self) -> Tensor:
        """A tensor on the same device, for Gaudi mode to tell the card from the host."""
        return self.formula.inputs.tensors[0]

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
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # which would trace away the gradient
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], _Logits) and args[0].plain is None:
            name = getattr(function, "__name__", "")
            if (function.__self__.__name__ if name == "__get__" else name) in _READ_NO_VALUES:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if name == "retain_grad":
                warnings.warn("a patched model's fused loss adds nothing to `logits.grad`", stacklevel=3)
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
    slices = [part for part in parts if part is not Ellipsis]
    reaches_classes = len(slices) == rank or (Ellipsis in parts and parts[-1] is not Ellipsis)
    return not reaches_classes or slices[-1] == slice(None)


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
    has_returned = _thread.head is None
    if (has_returned and name not in _CONVERSIONS) or torch.is_grad_enabled() != logits.own_values.has_gradient:
        return None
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


def _fused_loss(logits: _Logits, target: Any, ignore_index: int = -100, reduction: str = "mean", **options: Any) -> Any:
    formula = logits.formula
    has_options = any(value is not None and not (isinstance(value, float) and value == 0) for value in options.values())
    if has_options or logits.dim() != 2 or target.dtype is not torch.int64 or target.shape != logits.shape[:1]:
        return None
    if not formula.inputs.are_unchanged():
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
    return loss if autocast_dtype(x) else loss.to(logits.dtype)


def deferred(
    product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Stands for `product(x, weight, bias, dtype)`, unless the logits take less memory than the copy that it needs."""
    inputs, is_training = _Inputs(x, weight, bias), torch.is_grad_enabled() and x.requires_grad
    if _thread.is_sharded or not is_training:  # no backward pass will come first to tell of a change
        if x.numel() < x.shape[-1] ** 2:
            return product(x, weight, bias, dtype)
        inputs.copy()
    else:
        inputs.copy_at_next_gradient()
    like = torch.empty((*x.shape[:-1], len(weight)), dtype=dtype, device="meta")
    values = _Values(lambda *leaves: product(*leaves, dtype), inputs.as_they_were)
    return _Logits.new_one(values, _Formula(inputs, dtype), like, x, weight, bias)
