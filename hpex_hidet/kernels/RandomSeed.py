import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, checks
from hpex_hidet._runtime import card
from hpex_hidet.hpu.random import manual_seed

__all__ = ["random_seed"]


def random_seed(x: Tensor) -> None:
    """Seeds the card's generator with the one int32 in `x`, as `hpu.random.manual_seed` would. It waits for `x`."""
    checks.is_tensor("x", x)
    checks.has_dtype("x", x, (torch.int32,))
    if x.device != card.device():
        raise ValueError(f"x must be on the card, {card.device()}, got {x.device}")
    if x.numel() != 1:
        raise ValueError(f"x must have one element, got shape {list(x.shape)}")
    capture.refuse("random_seed", "the host reads the seed")
    manual_seed(int(x))
