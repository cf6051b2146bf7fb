import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.kv_cache import interleave_op, reorder_in_place_op, reorder_op


def _check(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checks.is_tensor(name, tensor)
    checks.needs_no_gradient("self", tensors["self"])


def _movable(cache: Tensor) -> Tensor:
    """A float64 tensor would send the op to plain PyTorch, though only its bits move."""
    return cache.view(torch.int64) if cache.dtype is torch.float64 else cache


def kv_reorder_(self: Tensor, start: Tensor, end: Tensor, beam_idx: Tensor) -> Tensor:
    _check(self=self, start=start, end=end, beam_idx=beam_idx)
    reorder_in_place_op(_movable(self), start, end, beam_idx)
    return self


def kv_reorder(self: Tensor, start: Tensor, end: Tensor, beam_idx: Tensor) -> Tensor:
    _check(self=self, start=start, end=end, beam_idx=beam_idx)
    copy: Tensor = reorder_op(_movable(self), start, end, beam_idx)
    return copy if copy.dtype is self.dtype else copy.view(self.dtype)


def in_place_interleave_(self: Tensor) -> Tensor:
    _check(self=self)
    interleave_op(_movable(self))
    return self
