import torch
from torch import Tensor

from _hpex_kernels.kv_cache.schedule import BEAMS


def reorder(cache: Tensor, start: Tensor, end: Tensor, beam_idx: Tensor) -> Tensor:
    entries, beams, positions = (
        torch.arange(size, device=cache.device) for size in (len(cache), BEAMS, cache.shape[3])
    )
    parents = beam_idx.long()[:, None] >> 2 * (BEAMS - 1 - beams) & 3
    is_moved = (start[:, None] <= positions) & (positions < end[:, None])
    return torch.where(is_moved[:, None, None, :, None], cache[entries[:, None], parents], cache)


def reorder_(cache: Tensor, start: Tensor, end: Tensor, beam_idx: Tensor) -> None:
    cache.copy_(reorder(cache, start, end, beam_idx))


def interleave_(cache: Tensor) -> None:
    cache.copy_(cache[torch.arange(len(cache), device=cache.device) // BEAMS])
