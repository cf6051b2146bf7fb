"""Runs one call in float32, and rounds its results once. Only torch's ops do that, so it traces and differentiates."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.gaudi._patches.fp8_arithmetic import gradients
from hpex_hidet.gaudi._patches.fp8_arithmetic.roles import Role, role_of

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_RUNNING_STATISTICS = {"batch_norm", "instance_norm", "native_batch_norm"}


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def _floats(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in leaves(values) if isinstance(value, Tensor) and value.is_floating_point()]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return type(value)([change(item) for item in value]) if isinstance(value, list | tuple) else change(value)


def _promoted(operands: list[Tensor]) -> torch.dtype:
    """By torch's rule, with FP8 as the narrowest of the floats. The two formats meet in float32, as the halves do."""
    dtypes = {tensor.dtype for tensor in [tensor for tensor in operands if tensor.dim()] or operands}
    if wider := dtypes.difference(FP8):
        return functools.reduce(torch.promote_types, wider)
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _saturated(values: Tensor, dtype: torch.dtype, keeps_infinity: bool = False) -> Tensor:
    """Torch's own conversion overflows to infinity or to NaN, depending on the format and the release."""
    largest = torch.finfo(dtype).max
    clamped = values.clamp(-largest, largest)
    return torch.where(values.isinf(), values, clamped) if keeps_infinity and dtype is torch.float8_e5m2 else clamped


def _saturate_gradient(dtype: torch.dtype, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else _saturated(grad, dtype) for grad in grads)


class _Operands:
    """The wide copies of one call's tensors."""

    def __init__(self, role: Role, dtype: torch.dtype) -> None:
        self._role, self._dtype = role, dtype
        self._copies: dict[int, Tensor] = {}

    def widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._dtype if value in FP8 else value
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.itemsize >= self._dtype.itemsize:
            return value
        if id(value) not in self._copies:
            copy = self._copies[id(value)] = value.to(self._dtype)
            if value.dtype in FP8 and (node := gradients.expected(copy).grad_fn):
                node.register_prehook(functools.partial(_saturate_gradient, value.dtype))
        return self._copies[id(value)]

    def rounded(self, dtype: torch.dtype, value: Any) -> Any:
        """Indices and booleans stay as they are, and so does what autocast has made."""
        if not isinstance(value, Tensor) or value.dtype is not self._dtype:
            return value
        if dtype not in FP8:
            return value.to(dtype)
        saturated = _saturated(value.detach(), dtype, keeps_infinity=not self._role.is_arithmetic).to(dtype)
        if not value.requires_grad:
            return saturated
        result = value.to(dtype)  # a gradient passes through a cast, even one that saturates
        result.detach().copy_(saturated)
        return gradients.expected(result)

    def write_back(self, targets: list[Tensor]) -> dict[int, Tensor]:
        """Returns the targets by the ids of the tensors that stood for them."""
        originals = {}
        for target in targets:
            copy = self._copies.get(id(target), target)
            if copy is not target:
                if copy.shape != target.shape:
                    target.resize_(copy.shape)
                target.copy_(self.rounded(target.dtype, copy))
            originals[id(copy)] = target
        return originals


def _targets(name: str, role: Role, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the call writes."""
    written = [kwargs.get(keyword) for keyword in role.outputs]
    if role.is_in_place:
        written += args[:1] or [kwargs.get("self"), kwargs.get("input")]
    if name in _RUNNING_STATISTICS:
        written += [*args[3:5], kwargs.get("running_mean"), kwargs.get("running_var")]
    return _floats(written)


def _one_by_one(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a `_foreach_` function, whose tensors each keep their own dtype."""

    def part(value: Any, index: int) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    results = [
        function(*(part(value, i) for value in args), **{name: part(value, i) for name, value in kwargs.items()})
        for i in range(len(args[0]))
    ]
    return None if results[0] is None else type(results[0])(leaves(results))


def compute(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    role = role_of(name)
    if name.startswith("_foreach_") and args and len({tensor.dtype for tensor in _floats(args[:1])}) > 1:
        return _one_by_one(function, args, kwargs)
    inputs = [*args, *(value for keyword, value in kwargs.items() if keyword not in role.outputs)]
    targets = _targets(name, role, args, kwargs)
    asked_for = [value for value in inputs if isinstance(value, torch.dtype)]
    dtype = asked_for[0] if asked_for else _promoted(_floats(inputs))
    is_double = torch.float64 in (dtype, *(target.dtype for target in targets))
    operands = _Operands(role, torch.float64 if is_double else torch.float32)

    wide_kwargs = {keyword: _mapped(operands.widened, value) for keyword, value in kwargs.items()}
    result = function(*(_mapped(operands.widened, value) for value in args), **wide_kwargs)

    originals = operands.write_back(targets)
    return _mapped(
        lambda value: originals[id(value)] if id(value) in originals else operands.rounded(dtype, value), result
    )
