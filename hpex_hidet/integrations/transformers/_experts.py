"""`experts_implementation="hpex_hidet"`: our mixture of experts, straight from a module's fused parameters."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.moe.problem import MOST_EXPERTS, Activation
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.moe import op, reference, validation
from hpex_hidet._ops.moe.arguments import Mixture
from hpex_hidet.integrations.transformers._modules import FOLLOWS_SETTINGS, Finding, Replacement, is_observed, is_plain

NAME = "hpex_hidet"
_FOUND = "_hpex_hidet_gate"
"""The attribute in which a module that asks for us by name keeps what its gate was found to compute."""
_HUGE = 2.0**100  # beyond any limit, and yet a float32
_SMALL = 2.0**-4
# Near 0, where the activations differ, and out to where any clamp shows.
_PROBES = [sign * size for size in (0.1, 0.5, 1.0, 2.0, 3.0, 5.0, 9.0, 30.0, 1e3, 1e6) for sign in (1, -1)]


class _Gate(NamedTuple):
    activation: Activation
    interleaved: bool
    alpha: float = 0.0
    limit: float = 0.0


def register() -> None:
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError:  # before transformers 5, each expert is a module of its own
        return
    ExpertsInterface.register(NAME, experts_forward)


def _rows(gates: Tensor, ups: Tensor, inner: int, interleaved: bool) -> Tensor:
    """Projections of the module's own width, in which the numbers go round until the last row is full."""
    places = torch.arange(ceil_div(len(gates), inner) * inner).view(-1, inner) % len(gates)
    return torch.stack([gates[places], ups[places]], -1 if interleaved else -2).flatten(1).double()


def _candidates(module: Any, inner: int, interleaved: bool) -> Iterator[_Gate]:
    yield from (_Gate(name, interleaved) for name in validation.ACTIVATIONS if name != "clamped_swiglu")
    # With an up of 0, the clamped gate is g * sigmoid(alpha * g), where g stops at the limit.
    rows = _rows(torch.tensor([_HUGE, _SMALL], dtype=torch.float64), torch.zeros(2), inner, interleaved)
    at_top, at_small = module._apply_gate(rows).flatten()[:2].tolist()
    if 0 < at_small < _SMALL and at_top > 0:
        alpha, limit = math.log(at_small / (_SMALL - at_small)) / _SMALL, at_top
        for _ in range(64):  # solves at_top = limit * sigmoid(alpha * limit)
            limit = (limit + at_top * (1 + math.exp(-abs(alpha) * limit))) / 2
        yield _Gate("clamped_swiglu", interleaved, alpha, limit)


def _judge_gate(module: Any) -> _Gate | None:
    """What `_apply_gate` computes, if it is one of our gates. The module's own flag may misstate the layout."""
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    gates, ups = torch.cartesian_prod(*[torch.tensor(_PROBES, dtype=torch.float64)] * 2).unbind(1)
    for interleaved in (False, True):
        rows, sizes = _rows(gates, ups, inner, interleaved), _rows(ups, ups, inner, False)[:, :inner].abs()
        if (found := module._apply_gate(rows.clone())).requires_grad:  # it has weights of its own to train
            return None
        for gate in _candidates(module, inner, interleaved):
            # Some modules go through float32, whose GELU keeps few digits of its tail.
            expected = reference.gated(rows, *gate)
            allowed = 1e-5 * expected.abs() + 1e-6 * (sizes.clamp(max=gate.limit or math.inf) + 1)
            if found.shape == expected.shape and ((found - expected).abs() <= allowed).all():
                return gate
    return None


def _gate_of(module: nn.Module) -> _Gate | None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            return _judge_gate(module)
    except Exception:  # it needs another device or dtype, say, and so is more than a function of these numbers
        return None


def _obstacle_in_parameters(module: Any) -> str:
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return "it does not use transformers' experts interface"
    if not module.has_gate:
        return "it has no gate"
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    names = ["gate_up_proj", "down_proj", *(["gate_up_proj_bias", "down_proj_bias"] if module.has_bias else [])]
    for name in names:
        tensor = getattr(module, name, None)
        if not isinstance(tensor, Tensor) or tensor.dim() != (2 if name.endswith("bias") else 3):
            return f"its {name} is not a stack"
        if tensor.dtype not in checks.FLOATS:
            return f"its {name} has dtype {tensor.dtype}"
        # FSDP's shards are plain again by the time of a call, but quantized weights never are.
        if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "device_mesh"):
            return f"its {name} is a {type(tensor).__name__}"
    return f"it has more than {MOST_EXPERTS} experts" if len(module.down_proj) > MOST_EXPERTS else ""


def _recognise(module: nn.Module) -> _Gate | str:
    """Its gate, or why we cannot compute it."""
    reason = _obstacle_in_parameters(module)
    return reason or _gate_of(module) or f"its gate is none of {', '.join(validation.ACTIVATIONS)}"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _required_gate(module: nn.Module) -> tuple[Any, ...]:
    if isinstance(found := _recognise(module), str):
        raise NotImplementedError(
            f"experts_implementation={NAME!r} cannot compute {type(module).__name__}, as {found}. Choose another."
        )
    vars(module)[_FOUND] = gate = tuple(found)
    return gate


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate = getattr(module, _FOUND, None) or _required_gate(module)
    return _mixture(module, gate, hidden_states, top_k_index, top_k_weights)


def _mixture(module: Any, gate: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """As with transformers' "grouped_mm", the result has the dtype of `hidden_states` whatever the weights have."""
    activation, interleaved, alpha, limit = gate
    gate_up, down = module.gate_up_proj, module.down_proj
    gating_bias, down_bias = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    x = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(down.dtype)
    call = Mixture(x, top_k_index, top_k_weights, [gate_up], [], [down], not module.is_transposed, activation)
    call = call.replace(gating_bias=gating_bias, down_bias=down_bias, interleaved=interleaved, alpha=alpha, limit=limit)
    return op.mixture(call).to(hidden_states.dtype)


def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
    is_usual = len(arguments) == 3 and not keywords and not getattr(self, "_is_expert_parallel", False)
    is_usual = is_usual and not any(is_observed(child) for child in self.children())
    if is_usual and is_plain(arguments[0]) and is_plain(self.gate_up_proj):
        return _mixture(self, self.hpex_hidet_gate, *arguments)
    return self.stock_forward(*arguments, **keywords)


@functools.cache
def _replacement(gate: _Gate) -> Replacement:
    return Replacement("experts", {"forward": forward, "hpex_hidet_gate": tuple(gate), **FOLLOWS_SETTINGS})


def _only_calls_the_interface(forward: Any) -> bool:
    """Transformers' own does, and so stands for any implementation. A subclass's may do more."""
    return hasattr(forward, "__wrapped__") and "_experts_implementation" in forward.__code__.co_names


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") or type(module).__name__.endswith("Experts")


def examine(module: nn.Module) -> Finding:
    if not is_experts(module):
        return None
    if isinstance(found := _recognise(module), str):
        return found
    return _replacement(found) if _only_calls_the_interface(type(module).forward) else "it has a forward of its own"
