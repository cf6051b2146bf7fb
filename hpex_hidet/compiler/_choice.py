"""Where our op is used, and where torch's or Inductor's stays."""

import math

import torch
from torch.fx import Node

from hpex_hidet._ops._core import fallback
from hpex_hidet._ops.linear import beats_torch
from hpex_hidet._runtime import settings
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._replacement import Kind, Replacement

# On a GPU, Inductor fuses norms, gates and RoPE with their neighbours, and torch's own attention is FlashAttention.
# These two should win by never storing the scores or the logits, which `tools/gpu_report/compiled.py` has yet to time.
WINS_ON_A_GPU: set[Kind] = {"written-out attention", "linear_cross_entropy"}

# A call of ours costs 10 to 15 µs more than Inductor's. These are the sizes at which they drew level on two cores of a
# Zen 5. Attention and the 16-bit linear layers were ahead at each size that was tried.
_LEAST_SIZES: dict[Kind, int] = {
    **dict.fromkeys(("rms_norm", "layer_norm", "rope", "gate", "cross_entropy", "linear_cross_entropy"), 2**17),
    "activation": 2**14,
    "linear": 2**20,
}
_FEWEST_ROWS = 4  # with fewer, a layer's time is that of reading its weight

_FAMILIES: dict[Kind, str] = {
    "gate": "activation",
    "linear_cross_entropy": "cross_entropy",
    "residual": "rms_norm",
    "written-out attention": "attention",
}


def size_of(root: Node, replacement: Replacement) -> int:
    """A linear layer's multiplications, or the elements of another's largest tensor. It adds no guard."""
    first, *_ = tensors = [*filter(nodes.is_tensor, (replacement.step.operands()[0], *replacement.nodes))]
    if replacement.kind != "linear":
        return max(math.prod(nodes.hints(nodes.value(one).shape)) for one in tensors)
    *rows, depth = nodes.hints(nodes.value(first).shape)
    return max(math.prod(rows), _FEWEST_ROWS) * depth * nodes.hint(nodes.value(root).shape[-1])


def reason_to_leave(kind: Kind, place: torch.device, dtype: torch.dtype, size: float = math.inf) -> str:
    """Empty if ours is to run. Under HPEX_HIDET_STRICT all of ours do but the linear layer, as with `patch`."""
    if isinstance(device := fallback.device_for(_FAMILIES.get(kind, kind), place), str):
        return device
    if kind == "linear":
        wins = beats_torch(place, dtype)
    elif settings.strict():
        wins = True
    elif place.type == "cuda":
        wins = kind in WINS_ON_A_GPU
    else:  # torch's attention has its products' speed
        wins = kind != "attention" or beats_torch(place, dtype)
    if not wins:
        return "torch's is faster here"
    gains_anyway = settings.strict() or (kind == "linear" and dtype is not torch.float32)
    return "" if gains_anyway or size >= _LEAST_SIZES.get(kind, 0) else "it is too small to gain"
