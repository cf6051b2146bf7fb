"""For each norm and attention class that `patch` knows, a subclass of the same name that runs our kernels.

A module changes class and keeps its state, so its hooks, copies and checkpoints need no care. Pickles of patched
models name these classes, so they must stay importable from here.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hpex_hidet._ops.rms_norm import forward_op as rms_norm
from hpex_hidet._ops.rope import rotate_op
from hpex_hidet.integrations.transformers._rebind import with_global

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")

FUSED: dict[type[nn.Module], type[nn.Module]] = {}
"""From a class of transformers to ours."""


class _Norm:
    """Only a home for `forward`: a pickled bound method is looked up again by its function's name."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        dtype = torch.promote_types(hidden_states.dtype, weight.dtype)  # as the stock module's last product has
        return rms_norm(hidden_states, weight, self.variance_epsilon, dtype)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """Stands in for a modeling file's `apply_rotary_pos_emb`."""
    if unsqueeze_dim != 1 or cos.shape[0] != 1:  # one row of positions broadcasts as it is
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return (
        rotate_op(q, cos, sin, None, "halves", False, torch.promote_types(q.dtype, cos.dtype)),
        rotate_op(k, cos, sin, None, "halves", False, torch.promote_types(k.dtype, cos.dtype)),
    )


def _define(stock: type[nn.Module], forward: Callable[..., Any]) -> None:
    # The name stays, because device maps and wrapping policies list classes by name.
    FUSED[stock] = globals()[stock.__name__] = type(
        stock.__name__, (stock,), {"forward": forward, "__module__": __name__}
    )


def _define_family(family: str) -> None:
    modeling = importlib.import_module(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
    _define(getattr(modeling, f"{family}RMSNorm"), _Norm.forward)
    # Attention's forward changes from release to release, so ours is the installed one with another RoPE.
    attention = getattr(modeling, f"{family}Attention")
    if forward := with_global(attention.forward, "apply_rotary_pos_emb", _rotate):
        _define(attention, forward)


for _family in FAMILIES:
    _define_family(_family)

STOCK = {fused: stock for stock, fused in FUSED.items()}
