"""What the ops' references share."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that arithmetic is done in: float32, or float64 for float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Philox4x32-7, on words held in int64. Products wrap around, and keep their bits."""
    (a, b, c, d), low_key, high_key = counter, seed, seed >> 32
    for _ in range(7):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (word & _WORD for word in (second >> 32 ^ b ^ low_key, second, first >> 32 ^ d ^ high_key, first))
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return [a, b, c, d]
