"""A module is replaced by giving it a subclass of the same name. It keeps its state, so its hooks and checkpoints need
no care.

A copy or a pickle holds the stock class, and is examined again as it is loaded.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

_PLAIN_TYPES = (Tensor, nn.Parameter)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TORCHS_OWN = frozenset(dir(nn.Module()))


@dataclass(frozen=True, eq=False)
class Replacement:
    what: str
    """For the report."""
    members: Mapping[str, Any] = field(repr=False)
    """Of the subclass. They find the stock `forward` as `stock_forward`."""


Finding = Replacement | str | None
"""What an examiner makes of a module: a replacement, the reason why there is none, or None if it is not its kind."""


def is_plain(tensor: Any) -> bool:
    """Whether our kernels take it. A subclass, such as a DTensor or a quantized weight, has its own meaning of ops."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_observed(module: nn.Module) -> bool:
    """Whether anything would notice if the module were not called, or gave something else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or "forward" in module.__dict__ or bool(torch_modules._has_any_global_hook())


def posing_as(stock: Callable[..., Any], ours: Any) -> Any:
    """Transformers reads a method's signature, and `inspect.unwrap` must not lead past ours."""
    functools.update_wrapper(ours, stock).__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    del ours.__wrapped__
    return ours


def replacement_of(module: nn.Module) -> Replacement | None:
    return getattr(type(module), "hpex_hidet_replacement", None)


def stock_class(kind: type) -> type:
    """FSDP and parametrizations put a class of their own on top of ours, which is then built again."""
    if "hpex_hidet_replacement" in vars(kind):
        return kind.__bases__[0]
    if not hasattr(kind, "hpex_hidet_replacement"):
        return kind
    return type(kind.__name__, tuple(map(stock_class, kind.__bases__)), dict(vars(kind)))


def _subclass(stock: type, members: Mapping[str, Any]) -> type:
    # The names stay, because device maps, wrapping policies and `save_pretrained` go by them.
    return type(
        stock.__name__, (stock,), {**members, "__module__": stock.__module__, "__qualname__": stock.__qualname__}
    )


def _reduce(module: nn.Module, protocol: object) -> tuple[Any, ...]:
    return arrival, (stock_class(type(module)),), module.__getstate__()


@functools.cache
def _fused_class(stock: Any, replacement: Replacement) -> type:
    own = {"hpex_hidet_replacement": replacement, "stock_forward": stock.forward, "__reduce_ex__": _reduce}
    own["stock_setattr"] = stock.__setattr__
    _our_forwards.add(replacement.members["forward"])
    return _subclass(stock, {**replacement.members, **own})


_our_forwards: set[Callable[..., Any]] = set()


def _bound_forwards(module: nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's, keeps the class's forward bound to this module."""
    forwards = {type(module).forward, *_our_forwards}
    methods = {name: value for name, value in vars(module).items() if isinstance(value, MethodType)}
    return [name for name, method in methods.items() if method.__self__ is module and method.__func__ in forwards]


def can_change_class(module: nn.Module) -> bool:
    """Whether another class's forward would really run."""
    return "forward" not in vars(module) or bool(_bound_forwards(module))


def _change_class(module: nn.Module, kind: Any) -> None:
    vars(module).update(dict.fromkeys(_bound_forwards(module), MethodType(kind.forward, module)))
    module.__class__ = kind


def replace(module: nn.Module, replacement: Replacement) -> None:
    stock: Any = type(module)
    _change_class(module, _fused_class(stock, replacement))


def restore(module: nn.Module) -> None:
    _change_class(module, stock_class(type(module)))


def _replace_if_known(module: nn.Module) -> None:
    from hpex_hidet.integrations.transformers._examining import examine

    if isinstance(finding := examine(module), Replacement):
        replace(module, finding)


def _set_and_examine(module: Any, name: str, value: Any) -> None:
    is_setting = name not in _TORCHS_OWN and hasattr(module, name) and not getattr(module, "_is_replica", False)
    is_setting = is_setting and not (isinstance(value, Tensor) and isinstance(getattr(module, name), Tensor))
    module.stock_setattr(name, value)
    if is_setting and can_change_class(module):
        restore(module)
        _replace_if_known(module)


FOLLOWS_SETTINGS = {"__setattr__": _set_and_examine}
"""Members for a replacement that a probe chose. The module is examined again when one of its settings changes."""


@functools.cache
def _arriving_class(stock: type) -> type:
    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = stock
        module.__setstate__(state)
        _replace_if_known(module)

    return _subclass(stock, {"__setstate__": set_state})


def arrival(stock: type) -> nn.Module:
    """Pickles of patched models name this function."""
    return object.__new__(_arriving_class(stock))


def __getattr__(name: str) -> type:
    """Pickles of version 1 name the norm and attention classes of four families as if they were defined here."""
    family = name.removesuffix("RMSNorm").removesuffix("Attention").lower()
    if family not in ("llama", "mistral", "qwen2", "qwen3"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _arriving_class(getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name))
