"""For each norm and attention class that `patch` knows, a subclass of the same name that runs our kernels.

A module changes class and keeps its state, so its hooks, copies and checkpoints need no care. Pickles of patched
models name these classes, so they must stay importable from here.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops.rms_norm import forward_op as rms_norm
from hpex_hidet._ops.rope import rotate_op
from hpex_hidet.integrations.transformers._race import Race, run
from hpex_hidet.integrations.transformers._rebind import with_global

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")

FUSED: dict[type[nn.Module], type[nn.Module]] = {}
"""From a class of transformers to ours."""


def _our_norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    dtype = torch.promote_types(x.dtype, weight.dtype)  # as the stock module's last product has
    return rms_norm(x, weight, module.variance_epsilon, dtype)


def _rows_kind(x: Tensor) -> str:
    return f"up to {next_power_of_two(x.shape[:-1].numel())} rows of {x.shape[-1]}"


_NORM = Race("rms_norm", _our_norm, lambda module, x: module.stock_forward(x), lambda module, x: (_rows_kind(x),))


class _Norm:
    """Only a home for `forward`: a pickled bound method is looked up again by its function's name."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return run(_NORM, self, hidden_states)


class _Rotation(NamedTuple):
    stock: Callable[..., tuple[Tensor, Tensor]]
    cos: Tensor
    sin: Tensor
    unsqueeze_dim: int


def _our_rope(rotation: _Rotation, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    _, cos, sin, unsqueeze_dim = rotation
    if unsqueeze_dim != 1 or cos.shape[0] != 1:  # one row of positions broadcasts as it is
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return (
        rotate_op(q, cos, sin, None, "halves", False, torch.promote_types(q.dtype, cos.dtype)),
        rotate_op(k, cos, sin, None, "halves", False, torch.promote_types(k.dtype, cos.dtype)),
    )


def _stock_rope(rotation: _Rotation, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return rotation.stock(q, k, rotation.cos, rotation.sin, unsqueeze_dim=rotation.unsqueeze_dim)


_ROPE = Race("rope", _our_rope, _stock_rope, lambda rotation, q, k: (_rows_kind(q),))


def _rotator(stock: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """What stands in for a modeling file's `apply_rotary_pos_emb`."""

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        return run(_ROPE, _Rotation(stock, cos, sin, unsqueeze_dim), q, k)

    return rotate


def _define(stock: type[nn.Module], forward: Callable[..., Any]) -> None:
    # The name stays, because device maps and wrapping policies list classes by name.
    FUSED[stock] = globals()[stock.__name__] = type(
        stock.__name__, (stock,), {"forward": forward, "stock_forward": stock.forward, "__module__": __name__}
    )


def _define_family(family: str) -> None:
    modeling = importlib.import_module(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
    _define(getattr(modeling, f"{family}RMSNorm"), _Norm.forward)
    # Attention's forward changes from release to release, so ours is the installed one with another RoPE.
    attention = getattr(modeling, f"{family}Attention")
    if forward := with_global(attention.forward, "apply_rotary_pos_emb", _rotator(modeling.apply_rotary_pos_emb)):
        _define(attention, forward)


for _family in FAMILIES:
    _define_family(_family)

STOCK = {fused: stock for stock, fused in FUSED.items()}
