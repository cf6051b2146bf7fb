import copy
import math
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops.multi_tensor import Batch

__all__ = ["FusedEMA"]

_RAMP_UPDATES = 2000


def _ramped(decay: float, updates: int) -> float:
    return decay * (1 - math.exp(-updates / _RAMP_UPDATES))


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


class FusedEMA:
    """Keeps in `ema` an exponential moving average of a model's floating-point parameters and buffers.

    The decay ramps up: after n updates it is `decay * (1 - exp(-n / 2000))`.
    """

    def __init__(self, model: nn.Module, decay: float = 0.9999, updates: int = 0) -> None:
        if not checks.real_number("decay", decay) >= 0:
            raise ValueError(f"decay must be at least 0, got {decay}")
        if not checks.real_number("updates", updates) >= 0:
            raise ValueError(f"updates must be at least 0, got {updates}")
        self.ema, self.updates = copy.deepcopy(_unwrapped(model)).eval(), updates
        self.decay: Callable[[int], float] = partial(_ramped, decay)
        self.updated_ema = list(self.ema.state_dict().values())

    def _pairs(self, model: nn.Module) -> list[tuple[Tensor, Tensor]]:
        """By position, and a tied weight once. The entries are read afresh, as `ema` may have been moved or cast."""
        averages, sources = self.ema.state_dict(keep_vars=True), _unwrapped(model).state_dict(keep_vars=True)
        if len(averages) != len(sources):
            raise ValueError(f"model must have the average's {len(averages)} state-dict entries, got {len(sources)}")
        pairs = {}
        for average, (name, source) in zip(averages.values(), sources.items(), strict=True):
            if isinstance(average, Tensor) and average.is_floating_point():
                if not isinstance(source, Tensor) or source.shape != average.shape:
                    checks.is_tensor(f"the model's {name}", source)
                    checks.has_shape(f"the model's {name}", source, average.shape)
                pairs[average.data_ptr() or id(average), average.numel()] = average, source
        return list(pairs.values())

    @capture.never_traced
    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        capture.refuse("FusedEMA.update", "its decay is worked out on the host")
        decay = self.decay(self.updates + 1)
        if pairs := self._pairs(model):
            settings = {"decay": decay, "rest": 1 - decay}
            multi_tensor.apply([Batch("moving_average", list(zip(*pairs, strict=True)), settings)])
        self.updates += 1

    def update_attr(
        self, model: nn.Module, include: Collection[str] = (), exclude: Collection[str] = ("process_group", "reducer")
    ) -> None:
        """Copies the model's public instance attributes onto `ema`."""
        for name, value in vars(model).items():
            if not (name.startswith("_") or name in exclude or (include and name not in include)):
                setattr(self.ema, name, value)
