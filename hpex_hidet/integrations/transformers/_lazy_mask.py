"""A mask that takes no memory unless something other than our attention looks at it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from hpex_hidet._ops.attention import spans

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn", "is_leaf", "is_cuda", "is_meta"
_NEED_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)


class Sight(NamedTuple):
    """Which keys each query sees. All that are given apply."""

    causal: bool = False
    visible: Tensor | None = None
    """Spans, `[batch, 1, queries, 2]`."""
    real: Tensor | None = None
    """Flags, `[batch, 1, 1, keys]`, for padding that has gaps."""
    may_be_blind: bool = False
    """Whether some query may see no key. Under a finite additive mask, such a query sees them all."""


class LazyMask(Tensor):
    """It has the shape and dtype of transformers' mask, and any use of its values is a use of that `dense` mask.

    So a model or a hook may slice it, add to it, or edit it in place. Our attention reads its `sight` instead.
    """

    sight: Sight
    made: Tensor | None
    made_version: int

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is Tensor.detach:  # as checkpointing does
            return arguments[0]
        with torch._C.DisableTorchFunctionSubclass():
            if function in _NEED_NO_VALUES or _is_being_inspected():
                return function(*arguments, **keywords)
            is_move = function is Tensor.to and not torch.compiler.is_compiling()  # as accelerate's hooks make
            if is_move and function(*arguments, **keywords) is arguments[0]:
                return arguments[0]
        return function(*tree_map(dense, arguments), **tree_map(dense, keywords))


def _is_being_inspected() -> bool:
    """By Dynamo itself, which asks a compiled layer's inputs for their strides and more. The layer's code it traces."""
    return not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


def lazy(sight: Sight, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> LazyMask:
    mask = torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.sight, mask.made = sight, None
    return mask


def dense(mask: Any) -> Any:
    """Anything but a lazy mask stays as it is. All layers share the result."""
    if not isinstance(mask, LazyMask):
        return mask
    if mask.made is None:
        mask.made = made = _spelled_out(mask)
        mask.made_version = _version_of(made)
    return mask.made


def sight_of(mask: Tensor | None) -> Sight | None:
    """None unless it is a lazy mask that nothing can have edited."""
    if not isinstance(mask, LazyMask):
        return None
    return mask.sight if mask.made is None or 0 <= _version_of(mask.made) == mask.made_version else None


def _version_of(tensor: Tensor) -> int:
    """-1 where edits are not counted."""
    return -1 if torch.compiler.is_compiling() or tensor.is_inference() else int(tensor._version)


def _spelled_out(mask: LazyMask) -> Tensor:
    sight, seen = mask.sight, torch.ones(mask.shape, dtype=torch.bool, device=mask.device)
    if sight.causal:
        seen = seen.tril_()
    if sight.visible is not None:
        seen &= spans.as_mask(sight.visible, seen.shape[3])
    if sight.real is not None:
        seen &= sight.real
    if mask.dtype is torch.bool:
        return seen
    return torch.where(seen, torch.zeros((), dtype=mask.dtype, device=mask.device), torch.finfo(mask.dtype).min)
