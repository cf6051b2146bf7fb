"""What a family of ops says of itself, so that tools can check, label and replay its calls."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._runtime.device import Device

Named = dict[str, Any]
"""A call's arguments, by their names in the op's record."""
Fill = Callable[[Sequence[int]], Tensor]
"""Gives the values for a shape."""

_ALIGNMENT = 16
_ROW_ELEMENTS = 1 << 16


def without_broadcast(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _strides_like(model: Tensor, shape: Sequence[int]) -> list[int]:
    """With the model's order of axes and its broadcasts, and with gaps that are aligned or not as its own are."""
    unit, last = _ALIGNMENT // model.itemsize, model.dim() - 1

    def depth(axis: int) -> tuple[float, int]:
        is_free = model.shape[axis] == 1  # its stride could be anything
        return (0 if axis == last else math.inf) if is_free else model.stride(axis), -axis

    strides, extent, models_extent = [0] * model.dim(), 1, 1
    for axis in sorted(range(model.dim()), key=depth):
        size, stride = model.shape[axis], model.stride(axis)
        if size > 1 and not stride:
            continue
        gap = 0 if size == 1 or stride == models_extent else (stride - extent - 1) % unit + 1
        strides[axis] = extent + gap
        extent, models_extent = strides[axis] * max(shape[axis], 1), stride * size if size > 1 else models_extent
    return strides


class Maker:
    """Makes a small call's tensors, on the host. It takes the layout of a real call's tensors, and never their values.

    Sizes can decide which program runs. So at `effort` 0 a call has the sizes that test a program best, and with each
    greater effort it comes closer to the real call's.
    """

    def __init__(self, device: Device, effort: int) -> None:
        self.device, self.effort, self._generator = device, effort, torch.Generator().manual_seed(0)

    def capped(self, actual: int, limit: int) -> int:
        """At most about the limit, and aligned as the real size is."""
        limit *= max(self.effort, 1)
        return min(actual, limit + (actual - limit) % _ALIGNMENT)

    def size(self, actual: int, typical: int) -> int:
        return self.capped(actual, typical) if self.effort else typical

    def width(self, actual: int, typical: int) -> int:
        """For an axis whose alignment matters."""
        return self.size(actual, typical + (actual - typical) % _ALIGNMENT)

    def rows(self, leading: Sequence[int], width: int) -> list[int]:
        """The leading axes of a tensor whose last has this width."""
        typical = [min(size, 2) for size in leading[:-1]] + [min(max(_ROW_ELEMENTS // max(width, 1), 3), 67)]
        return [self.size(*pair) for pair in zip(leading, typical, strict=False)]

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator, dtype=torch.float32)

    def between(self, low: float, high: float) -> Fill:
        return lambda shape: torch.empty(tuple(shape), dtype=torch.float32).uniform_(
            low, high, generator=self._generator
        )

    def integers(self, low: int, end: int) -> Fill:
        return lambda shape: torch.randint(low, end, tuple(shape), generator=self._generator)

    def tensor(self, model: Tensor | None, shape: Sequence[int], fill: Fill | None = None) -> Any:
        """Of this shape, and otherwise like the model. By default its values are normal."""
        if model is None:
            return None
        strides, offset = _strides_like(model, shape), model.data_ptr() % _ALIGNMENT // model.itemsize
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        tensor = torch.zeros(offset + last + 1, dtype=model.dtype).as_strided(tuple(shape), strides, offset)
        own = without_broadcast(tensor)
        own.copy_((fill or self.normal)(own.shape))
        return tensor

    def broadcast(self, model: Tensor | None, shape: Sequence[int], fill: Fill | None = None) -> Any:
        """For a model that broadcasts to the shape."""
        if model is None:
            return None
        sizes = ([1] * model.dim() + [*shape])[len(shape) :]
        return self.tensor(model, [new if old > 1 else 1 for old, new in zip(model.shape, sizes, strict=True)], fill)

    def holding(self, model: Tensor | None, values: Tensor) -> Any:
        return None if model is None else values.to(model.dtype)


def _as_they_are(call: Named, results: list[Tensor], device: Device | None) -> list[Tensor]:
    return results


class Family(NamedTuple):
    name: str
    """As `hpex-hidet check` and `HPEX_HIDET_TORCH_OPS` take it."""
    small_call: Callable[[Named, Maker], Named]
    """From a real call to the arguments that a small one has in their place. It must replace every tensor."""
    slack: Callable[[Named, Device], float] = lambda call, device: 0.0
    """A further relative error that the definition allows."""
    comparable: Callable[[Named, list[Tensor], Device | None], list[Tensor]] = _as_they_are
    """Brings a device's results, or with None the reference's, to a form that does not depend on who made them."""
    rival: Callable[[Named], Callable[[], object] | None] = lambda call: None
    """What to time as torch's way to make a call, where the op's fallback does more than torch itself would."""

    # The rest is for recorded calls. The first two get a `Geometry` in place of each tensor.
    label: Callable[[Named], str] = lambda call: ""
    """What follows the first tensor's shape."""
    flops: Callable[[Named], float] = lambda call: 0
    flags: Sequence[str] = ()
    """The arguments that a label names if they are set."""
    keeps_values: Callable[[str, torch.dtype], bool] = lambda name, dtype: not dtype.is_floating_point
    """Whether a tensor's values steer the work or must be valid. The others become noise."""
    made_valid: Callable[[Named], Named] = lambda call: {}
    """The arguments that must take the place of noise, such as a backward pass's saved results."""
    reads_back: bool = False
    """Whether its later kernels depend on what the host reads from its first."""
