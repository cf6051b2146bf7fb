"""Plain arithmetic works on FP8 tensors: it is computed in float32, and rounded once.

The dispatcher has no key for a dtype, so a kernel there would box the arguments of every call, and would round inside
a composite op. So one hook in C stands before all of torch's bindings, and only looks at other calls' dtypes.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from hpex_hidet._runtime.program import CompileError
from hpex_hidet.gaudi._patches.fp8_arithmetic import hooks, widening
from hpex_hidet.gaudi._patches.fp8_arithmetic.roles import role_of
from hpex_hidet.gaudi._patches.replacing import Function, assign, wrap
from hpex_hidet.hpu._untraced import never_compiled

_REFUSAL = re.compile(r"(not implemented for|Promotion for|precision dtypes not supported. Got) '?Float8")
_WRITTEN_IN_PYTHON = "normalize", "softsign", "tanhshrink"
"""Each of their steps would round."""


@never_compiled
def _is_arithmetic(name: str) -> bool:
    return role_of(name).is_arithmetic


def _is_overridden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A subclass or a mode sees the call first. It comes back here if they pass it on."""
    return torch.overrides.has_torch_function(tuple(widening.leaves([*args, *kwargs.values()])))


def _is_ours(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None) -> bool:
    if error is not None and (not _REFUSAL.search(str(error)) or role_of(name).is_about_dtypes):
        return False
    return not _is_overridden(args, kwargs)


@never_compiled
def _call_builtin(builtin: Function, self: Tensor | None, args: Any, kwargs: Any, error: Exception | None) -> Any:
    name, args, kwargs = builtin.__name__, (*([] if self is None else [self]), *(args or ())), kwargs or {}
    return widening.compute(name, builtin, args, kwargs) if _is_ours(name, args, kwargs, error) else ...


def _call_operator(operator: Any, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Does for `torch.ops.aten` what the hooks do for the built-in functions."""
    packet = operator.overloadpacket if isinstance(operator, OpOverload) else operator
    namespace, _, name = packet._qualified_op_name.partition("::")
    if namespace != "aten":
        return original(operator, *args, **kwargs)
    if not (_is_arithmetic(name) and _is_ours(name, args, kwargs, None)):
        try:
            return original(operator, *args, **kwargs)
        except RuntimeError as error:
            if not _is_ours(name, args, kwargs, error):
                raise
    return widening.compute(name, operator, args, kwargs)


def _hook_operators(concerns_fp8: Callable[..., bool]) -> None:
    """These repeat the short way through torch's two methods, since a second frame would slow every call."""
    call_overload, call_packet = OpOverload.__call__, OpOverloadPacket.__call__

    def overloads(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if concerns_fp8(args, kwargs):
            return _call_operator(self, call_overload, args, kwargs)
        return self._op(*args, **kwargs)

    def packets(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if concerns_fp8(args, kwargs):
            return _call_operator(self, call_packet, args, kwargs)
        return call_packet(self, *args, **kwargs) if self._has_torchbind_op_overload else self._op(*args, **kwargs)

    assign(OpOverload, "__call__", never_compiled(overloads))
    assign(OpOverloadPacket, "__call__", never_compiled(packets))


def _rounding_once(concerns_fp8: Callable[..., bool], original: Function) -> Function:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if concerns_fp8(arguments, keywords) and not _is_overridden(arguments, keywords):
            return widening.compute(original.__name__, original, arguments, keywords)
        return original(*arguments, **keywords)

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return wrapper


def _dividing_once(divide_by: Function) -> Function:
    """Torch works out `2 / x` as `x.reciprocal() * 2`, which would round twice."""

    def wrapper(self: Tensor, other: Any) -> Any:
        if self.dtype in widening.FP8 and not _is_overridden((self, other), {}):
            return widening.compute("div", _quotient, (other, self), {})
        return divide_by(self, other)

    return wrapper


def _quotient(dividend: Any, divisor: Tensor) -> Any:
    return torch.div(dividend, divisor) if isinstance(dividend, Tensor | int | float) else NotImplemented


def install() -> None:
    try:
        concerns_fp8 = hooks.install(_is_arithmetic, _call_builtin)
    except CompileError:  # a GPU needs no g++ for anything else, and without this torch says what it lacks
        return
    _hook_operators(concerns_fp8)
    wrap(Tensor, "__rtruediv__", _dividing_once)
    for name in _WRITTEN_IN_PYTHON:
        wrap(torch.nn.functional, name, partial(_rounding_once, concerns_fp8))
