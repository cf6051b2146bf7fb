"""Activation modules, and what stands for `activation(gate) * up` in their parents."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from _hpex_kernels.activation.schedule import Kind
from hpex_hidet._ops.activation import KINDS, activate, activate_halves, reference
from hpex_hidet.integrations.transformers import _probing, _recipes
from hpex_hidet.integrations.transformers._modules import (
    FOLLOWS_SETTINGS,
    Finding,
    Replacement,
    is_observed,
    is_plain,
    replace,
)
from hpex_hidet.integrations.transformers._race import Race, rows_kind, run

Activation = Callable[[Tensor], Tensor]


def _inputs() -> list[Tensor]:
    """Near 0, where the activations differ, and out to where any clamp shows."""
    x = _probing.numbers(2, 3, 32).double()
    return [2 * x, 1e3 * x[0], 1e-3 * x[None]]


def kind_of(function: Activation) -> Kind | None:
    """The tanh GELU comes within 5e-4 of the exact one, and some modules compute in float32."""
    results = [(x, _probing.outcome(function, x)) for x in _inputs()]
    keeps_dtype = getattr(_probing.outcome(function, _inputs()[0].bfloat16()), "dtype", None) is torch.bfloat16

    def matches(kind: Kind) -> bool:
        ours, x = partial(reference.forward, up=None, kind=kind, halves=False), _inputs()[0]
        has_its_values = all(_probing.agree(y, ours(x), 5e-6) for x, y in results)
        return has_its_values and _probing.have_equal_gradients(partial(function, x), partial(ours, x), [x])

    return next((kind for kind in KINDS if matches(kind)), None) if keeps_dtype else None


@_probing.once_for_its_like
def _recognise(module: nn.Module) -> Kind | None:
    if _probing.changes_itself(module, _inputs()[0]):
        return None
    twins = [_probing.stand_in(module, training=training) for training in (False, True)]
    kinds = {kind_of(partial(type(twin).forward, twin)) for twin in twins}
    return kinds.pop() if len(kinds) == 1 else None


def _remembered(make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    if _recipes.is_wanted(y := make(*sources)):
        _recipes.keep(y, make, *sources)
    return y


def _our_activation(module: Any, x: Tensor) -> Tensor:
    if (kind := module.hpex_hidet_activation) == "relu":  # which keeps its result, and not its input
        return activate(x, None, kind)
    return _remembered(lambda x: activate(x, None, kind), x)


def _our_gate(module: Any, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """Without `up`, the gate's tensor holds both."""
    kind = module.hpex_hidet_activation
    if up is None:
        return _remembered(lambda both: activate_halves(both, kind), gate)
    return _remembered(lambda gate, up: activate(gate, up, kind), gate, up)


def _stock_gate(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return activation(gate) * up


def _kind(module: Any, *tensors: Tensor) -> tuple[str, ...]:
    return module.hpex_hidet_activation, rows_kind(tensors[0])


_ALONE = Race("activation", _our_activation, lambda module, x: module.stock_forward(x), _kind)
_GATE = Race(
    "activation",
    _our_gate,
    lambda module, *tensors: _stock_gate(module.stock_forward, *tensors),
    lambda module, *tensors: (*_kind(module, *tensors), "gate" if len(tensors) == 2 else "gate of halves"),
)


def gated(activation: Any, *tensors: Any) -> Any:
    """`activation(gate) * up`, from those two or from one tensor that has them as its halves."""
    is_ours = getattr(activation, "hpex_hidet_activation", None) and not is_observed(activation)
    if not (is_ours and all(map(is_plain, tensors)) and tensors[0].shape == tensors[-1].shape):
        return _stock_gate(activation, *tensors)
    return run(_GATE, activation, *tensors)


def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) != 1 or keywords or not is_plain(arguments[0]):
        return self.stock_forward(*arguments, **keywords)
    return run(_ALONE, self, arguments[0])


@functools.cache
def _replacement(kind: Kind) -> Replacement:
    return Replacement(kind, {"forward": forward, "hpex_hidet_activation": kind, **FOLLOWS_SETTINGS})


def examine(module: nn.Module) -> Finding:
    if _probing.is_leaf_of_one_input(module) and not module._parameters and (kind := _recognise(module)):
        return _replacement(kind)
    if not type(module).__module__.endswith((".activation", ".activations")) or module._modules:
        return None
    return "it works in place" if getattr(module, "inplace", False) else f"it is none of {', '.join(KINDS)}"


replace(_SILU := nn.SiLU(), _replacement("silu"))


def gated_by_silu(*tensors: Any) -> Any:
    """For a module that calls the function."""
    return gated(_SILU, *tensors)
