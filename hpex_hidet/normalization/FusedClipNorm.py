from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops.multi_tensor import Batch, shards

__all__ = ["FusedClipNorm"]


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, Tensor):
        return [parameters]
    if not isinstance(parameters, Iterable):
        raise TypeError(f"parameters must be a tensor or an iterable of tensors, got {type(parameters).__name__}")
    listed = list(parameters)
    for kind in set(map(type, listed)):
        if not issubclass(kind, Tensor):
            raise TypeError(f"parameters must hold tensors, got {kind.__name__}")
    return listed


class FusedClipNorm:
    """Scales gradients in place, so that their joint L2 norm is at most `max_norm`.

    The constructor only learns the dtype and the device of the first floating-point one of `parameters`.
    """

    _was_captured = False

    def __init__(self, parameters: Tensor | Iterable[Tensor], max_norm: float) -> None:
        listed = _listed(parameters) or [torch.empty(0, dtype=torch.float32)]
        first = next(filter(Tensor.is_floating_point, listed), listed[0])  # quantized models have integer ones
        checks.has_dtype("parameters", first)
        if not checks.real_number("max_norm", max_norm) >= 0:
            raise ValueError(f"max_norm must be at least 0, got {max_norm}")
        self.dtype, self.norm_type = first.dtype, 2.0
        device = "cpu" if first.is_meta else first.device
        self.max_norm_t = torch.full((1,), float(max_norm), dtype=torch.float64, device=device).to(self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        """Once a graph has captured `max_norm_t`, a new limit goes into that tensor."""
        if name == "max_norm_t" and self._was_captured:
            self.max_norm_t.detach().copy_(torch.as_tensor(value).detach().reshape(self.max_norm_t.shape))
        else:
            super().__setattr__(name, value)

    @capture.never_traced
    @torch.no_grad()
    def clip_norm(self, parameters: Tensor | Iterable[Tensor]) -> Tensor:
        """Returns the norm before clipping, with shape `[1]`. That of sharded gradients is taken over all ranks."""
        params = _listed(parameters)
        shards.refuse_flat_parts("FusedClipNorm", params, instead=", or call its own clip_grad_norm_")
        grads = list({id(grad): grad for p in params if (grad := p.grad) is not None}.values())
        if not grads:
            return torch.tensor(0.0, device="cpu")
        squares = multi_tensor.sum_of_squares(grads)
        vars(self)["max_norm_t"] = self.max_norm_t.to(squares.device)  # the model may have moved since the constructor
        self._was_captured |= capture.is_under_way()
        norm = squares.new_empty(1, dtype=self.dtype)
        clip = Batch("clip", [grads], lr=self.max_norm_t, given=squares)
        multi_tensor.apply([Batch("root", [[norm]], given=squares), clip])
        return norm
