"""The small calls. The number of classes chooses the program, up to the widest that there is."""

import torch

from _hpex_kernels.cross_entropy.schedule import SHARE
from hpex_hidet._ops._core.family import Family, Maker, Named, without_broadcast
from hpex_hidet._ops.cross_entropy import reference
from hpex_hidet._ops.cross_entropy.arguments import Backward

_WIDE_ROW = 20_000  # more than one batch of the largest block
_SIZE = 20_000


def _with_statistics(call: Named) -> Named:
    if "statistics" not in call:
        return {}
    statistics = reference.statistics_of(Backward(**call))
    return {"statistics": statistics, "divisor": statistics[SHARE].sum()}


def _small_rows(call: Named, make: Maker) -> Named:
    *leading, classes = call["input"].shape
    classes = make.capped(classes, _WIDE_ROW)
    rows = make.rows(leading, classes)
    small = {
        "input": make.tensor(call["input"], (*rows, classes)),
        "weight": make.tensor(call["weight"], [classes], make.between(0.5, 2)),
        "ignore_index": -100,
    }
    if call["target"].is_floating_point():
        small["target"] = make.tensor(call["target"], (*rows, classes), lambda shape: make.normal(shape).softmax(-1))
    else:
        small["target"] = make.integers(0, classes)(rows) if classes else torch.full(rows, -100)
        small["target"].view(-1)[1::5] = -100
    if "grad" in call:
        small["grad"] = make.tensor(call["grad"], rows if call["grad"].dim() else [], make.between(1, 2))
    return small | _with_statistics(call | small)


def _small_call(call: Named, make: Maker) -> Named:
    if "input" in call:
        return _small_rows(call, make)
    size = [make.width(call["out"].numel(), _SIZE)]
    flat = {name: None if call[name] is None else call[name].view(-1) for name in ("out", "sums")}
    numbers = {name: make.between(1, 2)([]) for name in ("grad", "divisor")}
    return {name: make.tensor(model, size) for name, model in flat.items()} | numbers


def _made_valid(call: Named) -> Named:
    """Noise would give masses of both signs, whose sums cancel."""
    for name in ("target", "weight"):
        if call.get(name) is not None and call[name].is_floating_point():
            without_broadcast(call[name]).abs_()
    return _with_statistics(call)


CROSS_ENTROPY = Family("cross_entropy", _small_call, flags=["label_smoothing", "softcap"], made_valid=_made_valid)
