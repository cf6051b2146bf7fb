import copy
import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops.multi_tensor import Batch, remainders, shards
from hpex_hidet.movingavrg._rebinding import Rebinder

__all__ = ["FusedEMA"]

_RAMP_UPDATES = 2000


def _ramped(decay: float, updates: int) -> float:
    return decay * (1 - math.exp(-updates / _RAMP_UPDATES))


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def _copy_of(model: nn.Module) -> nn.Module:
    """A deep copy shares functions with the original, and so whatever their closures hold."""
    twin = copy.deepcopy(model)
    rebound = Rebinder(model, twin)
    for module in twin.modules():
        vars(module).update({name: rebound(value) for name, value in vars(module).items() if callable(value)})
    return twin


def _is_behaviour(model: nn.Module, name: str, value: object) -> bool:
    """Whether it replaces a method, or is a method of such a replacement, as a graph's `clear_cache` is."""
    owner = getattr(value, "__self__", None) if callable(value) else None
    return callable(getattr(type(model), name, None)) or (owner is not None and owner is vars(model).get("forward"))


class FusedEMA:
    """Keeps in `ema` an exponential moving average of a model's floating-point parameters and buffers.

    The decay ramps up: after n updates it is `decay * (1 - exp(-n / 2000))`.
    """

    def __init__(self, model: nn.Module, decay: float = 0.9999, updates: int = 0) -> None:
        if not checks.real_number("decay", decay) >= 0:
            raise ValueError(f"decay must be at least 0, got {decay}")
        if not checks.real_number("updates", updates) >= 0:
            raise ValueError(f"updates must be at least 0, got {updates}")
        self.ema, self.updates = _copy_of(_unwrapped(model)).eval(), updates
        self.decay: Callable[[int], float] = partial(_ramped, decay)
        self.updated_ema = list(self.ema.state_dict().values())

    @cached_property
    def _remainders(self) -> dict[int, Tensor]:
        """What rounding left off each 16-bit average, by its position."""
        return {}

    def _remainder(self, position: int, average: Tensor) -> Tensor:
        kept = self._remainders.get(position)
        if kept is None or kept.shape != average.shape or shards.distribution(kept) != shards.distribution(average):
            with torch.inference_mode(False):
                kept = remainders.new(average)
        self._remainders[position] = kept = kept if kept.device == average.device else kept.to(average.device)
        return kept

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
        settings, wide, narrow = {"decay": decay, "rest": 1 - decay}, [], []
        for position, (average, source) in enumerate(self._pairs(model)):
            if average.dtype in remainders.NARROW:
                narrow.append((average, self._remainder(position, average), source))
            else:
                wide.append((average, source))
        kinds: dict[str, list[Any]] = {"moving_average": wide, "moving_average_with_remainder": narrow}
        multi_tensor.apply(
            [Batch(rule, list(zip(*rows, strict=True)), settings) for rule, rows in kinds.items() if rows]
        )
        self.updates += 1

    def update_attr(
        self, model: nn.Module, include: Collection[str] = (), exclude: Collection[str] = ("process_group", "reducer")
    ) -> None:
        """Copies the model's public attributes. `ema` keeps its own methods, and its mode unless that is included."""
        rebound = Rebinder(_unwrapped(model), self.ema)
        for name, value in vars(model).items():
            is_chosen = name in include if include else name != "training"
            if is_chosen and not (name.startswith("_") or name in exclude or _is_behaviour(model, name, value)):
                setattr(self.ema, name, rebound(value))
