"""Finds what can stand for a module."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from hpex_hidet.integrations.transformers import _activations, _experts, _gates, _linear, _loss, _norms, _rotations
from hpex_hidet.integrations.transformers._modules import Finding, Replacement, can_change_class, is_plain


class _Experts:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
        is_usual = len(arguments) == 3 and not keywords and not getattr(self, "_is_expert_parallel", False)
        if is_usual and is_plain(arguments[0]) and is_plain(self.gate_up_proj):
            return _experts.experts_forward(self, *arguments)
        return self.stock_forward(*arguments, **keywords)


_EXPERTS = Replacement("experts", {"forward": _Experts.forward})


def _examine_experts(module: nn.Module) -> Finding:
    if not hasattr(module, "_apply_gate") and not type(module).__name__.endswith("Experts"):
        return None
    return _experts.obstacle(module) or _EXPERTS


_EXAMINERS = (
    _linear.examine,
    _loss.examine,
    _examine_experts,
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
