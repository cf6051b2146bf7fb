"""RMSNorm and LayerNorm, in whatever words a model has written them."""

import functools
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpex_hidet._ops import layer_norm, rms_norm
from hpex_hidet._ops._core.autocast import reduction_dtype, rms_norm_dtype
from hpex_hidet.integrations.transformers import _probing, _recipes
from hpex_hidet.integrations.transformers._modules import FOLLOWS_SETTINGS, Finding, Replacement, is_plain
from hpex_hidet.integrations.transformers._race import Race, rows_kind, run

_USUAL_EPSILONS = 1e-5, 1e-6, 1e-8, 1e-12, torch.finfo(torch.float32).eps
_WEIGHTLESS_WIDTH = 24
_DTYPE_RULES = {
    "input": lambda x, weight: x,
    "promoted": torch.promote_types,
    "weight": lambda x, weight: weight,
    "float32": lambda x, weight: torch.float32,
}


class _Norm(NamedTuple):
    is_centred: bool
    eps: str | float
    """An attribute's name, so that a later change to it counts, or a number in the code."""
    weight: str | None
    bias: str | None
    offset: float
    """What is added to the weight, as in Gemma."""
    dtype_rule: str = "input"

    def operands(self, module: nn.Module) -> tuple[Any, Any, float]:
        weight, bias = self.weight and getattr(module, self.weight), self.bias and getattr(module, self.bias)
        return weight, bias, getattr(module, self.eps) if isinstance(self.eps, str) else self.eps


def _definition(norm: _Norm, module: nn.Module, x: Tensor) -> Tensor:
    weight, bias, eps = norm.operands(module)
    x = x.double() - x.double().mean(-1, keepdim=True) if norm.is_centred else x.double()
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return y * (1 if weight is None else weight + norm.offset) + (0 if bias is None else bias)


def _candidates(module: nn.Module, names: list[str]) -> Iterator[_Norm]:
    epsilons: list[Any] = [
        name for name, value in _probing.settings_of(module).items() if isinstance(value, float) and value < 1
    ]
    weight, bias = (*names, None, None)[:2]
    for is_centred, eps, offset in product((False, True), (*epsilons, *_USUAL_EPSILONS), (0.0, 1.0)):
        yield _Norm(is_centred, eps, weight, bias, offset)


def _inputs(width: int) -> list[Tensor]:
    """Of each rank, and from where only the epsilon counts to where any clamp would show."""
    shapes = (5, width), (2, 3, width), (2, 4, 3, width), (2, 3, width), (2, 3, width)
    sizes = 1e-3, 1.0, 1e3, 1e-4, 1e-6
    return [(_probing.numbers(*shape) + 0.5) * size for shape, size in zip(shapes, sizes, strict=True)]


def _computes(module: nn.Module, norm: _Norm, inputs: list[Tensor]) -> bool:
    changes: list[dict[str, Any]] = [{"training": False}, {"training": True}]
    for change in (*changes, *([{norm.eps: 0.25}] if isinstance(norm.eps, str) else [])):
        twin = _probing.stand_in(module, **change)
        forward = partial(type(twin).forward, twin)
        if not all(_probing.agree(_probing.outcome(forward, x), _definition(norm, twin, x)) for x in inputs):
            return False
    x, weights = inputs[1].clone(), [weight for weight in twin._parameters.values() if weight is not None]
    return _probing.have_equal_gradients(partial(forward, x), partial(_definition, norm, twin, x), [x, *weights])


def _dtype_rule(module: nn.Module, x: Tensor) -> str | None:
    """A mix of dtypes that the module refuses says nothing."""
    found = {}
    for own, weights in product((torch.bfloat16, torch.float32), repeat=2):
        twin = _probing.stand_in(module, weights)
        if (y := _probing.outcome(partial(type(twin).forward, twin), x.to(own))) is not None:
            found[own, weights if any(p is not None for p in module._parameters.values()) else own] = y.dtype
    rules = (name for name, rule in _DTYPE_RULES.items() if all(rule(*pair) is dtype for pair, dtype in found.items()))
    return next(rules, None)


@_probing.once_for_its_like
def _recognise(module: nn.Module) -> _Norm | None:
    weights = {name: p for name, p in module._parameters.items() if p is not None}
    if len(weights) > 2 or any(p.dim() != 1 or not p.numel() for p in weights.values()):
        return None
    shape = next(iter(weights.values())).shape if weights else getattr(module, "normalized_shape", None)
    inputs = _inputs(shape[-1] if isinstance(shape, tuple) and shape else _WEIGHTLESS_WIDTH)
    if _probing.changes_itself(module, inputs[1]):
        return None
    norm = next((norm for norm in _candidates(module, [*weights]) if _computes(module, norm, inputs)), None)
    rule = norm and _dtype_rule(module, inputs[1])
    return norm._replace(dtype_rule=rule) if norm and rule else None


def _dtype(module: nn.Module, norm: _Norm, x: Tensor, weight: Tensor | None) -> torch.dtype:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) and norm.dtype_rule == "input":  # autocast may widen these
        return reduction_dtype(x) if norm.is_centred else rms_norm_dtype(x)
    return _DTYPE_RULES[norm.dtype_rule](x.dtype, x.dtype if weight is None else weight.dtype)


def _ours(module: Any, x: Tensor) -> Tensor:
    weight, bias, eps = (norm := module.hpex_hidet_norm).operands(module)
    op, dtype = layer_norm.general if norm.is_centred else rms_norm.general, _dtype(module, norm, x, weight)
    y: Tensor = op(x, weight, bias, eps, dtype, norm.offset)
    if _recipes.is_wanted(y):
        # By then FSDP may have freed the weights, if the reader is in another unit.
        weight, bias = (tensor if tensor is None else tensor.detach().clone() for tensor in (weight, bias))
        _recipes.keep(y, lambda x: op(x, weight, bias, eps, dtype, norm.offset), x)
    return y


def _race(name: str) -> Race:
    return Race(name, _ours, lambda module, x: module.stock_forward(x), lambda module, x: (rows_kind(x),))


_RMS_NORM, _LAYER_NORM = _race("rms_norm"), _race("layer_norm")


def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) != 1 or keywords or not is_plain(x := arguments[0]):
        return self.stock_forward(*arguments, **keywords)
    weight, bias, _ = self.hpex_hidet_norm.operands(self)
    if not all(tensor is None or (is_plain(tensor) and tensor.shape == x.shape[-1:]) for tensor in (weight, bias)):
        return self.stock_forward(x)
    return run(_LAYER_NORM if self.hpex_hidet_norm.is_centred else _RMS_NORM, self, x)


@functools.cache
def _replacement(norm: _Norm) -> Replacement:
    members = {"forward": forward, "hpex_hidet_norm": norm, **FOLLOWS_SETTINGS}
    return Replacement("layer_norm" if norm.is_centred else "rms_norm", members)


def examine(module: nn.Module) -> Finding:
    if _probing.is_leaf_of_one_input(module) and (norm := _recognise(module)):
        return _replacement(norm)
    is_called_one = any(base.__name__.endswith("Norm") for base in type(module).__mro__)
    return (
        "it is neither an RMSNorm nor a LayerNorm of the last axis" if is_called_one and not module._modules else None
    )
