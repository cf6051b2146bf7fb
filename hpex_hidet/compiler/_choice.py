"""Where our op is used, and where torch's or Inductor's stays."""

import torch

from hpex_hidet._ops._core import fallback
from hpex_hidet._ops.linear import beats_torch
from hpex_hidet._runtime import settings
from hpex_hidet.compiler._replacement import Kind

# On a GPU, Inductor fuses norms, gates and RoPE with their neighbours, and torch's own attention is FlashAttention.
# These two win by never storing the scores or the logits. `tools/gpu_report/compiled.py` times each kind.
WINS_ON_A_GPU: set[Kind] = {"written-out attention", "linear_cross_entropy"}

_FAMILIES: dict[Kind, str] = {
    "gate": "activation",
    "linear_cross_entropy": "cross_entropy",
    "residual": "rms_norm",
    "written-out attention": "attention",
}


def reason_to_leave(kind: Kind, place: torch.device, dtype: torch.dtype) -> str:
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
    return "" if wins else "torch's is faster here"
