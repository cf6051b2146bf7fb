"""Finds what can stand for a module."""

from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from hpex_hidet.integrations.transformers import (
    _activations,
    _experts,
    _gates,
    _generation,
    _linear,
    _loss,
    _norms,
    _rotations,
)
from hpex_hidet.integrations.transformers._modules import Finding, Replacement, can_change_class


def _examine_model(module: nn.Module) -> Finding:
    stock: Any = type(module)
    finding = _loss.examine(module)
    return _generation.with_fast_steps(finding, stock) if isinstance(finding, Replacement) else finding


_EXAMINERS = (
    _linear.examine,
    _examine_model,
    _experts.examine,
    _activations.examine,
    _norms.examine,
    _rotations.examine,
    _gates.examine,
)


def examine(module: nn.Module) -> Finding:
    """It changes nothing that the module computes."""
    reason = None
    for examiner in _EXAMINERS:
        if isinstance(finding := examiner(module), Replacement):
            if is_parametrized(module):
                return "it has a parametrization"
            return finding if can_change_class(module) else "its forward was replaced"
        reason = reason or finding
    return reason
