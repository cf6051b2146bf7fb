"""A rule as the op of a trial. Its call has the `rule`, its `columns` and its `settings`."""

import itertools

import torch
from torch import Tensor

from _hpex_kernels.multi_tensor.rules import RULES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.multi_tensor import remainders
from hpex_hidet._ops.multi_tensor.batch import Batch
from hpex_hidet._runtime.device import Device

_SIZES = 140_003, 8193, 1001  # the first spans several chunks of any schedule
_NEVER_NEGATIVE = "exp_avg_sq", "max_exp_avg_sq", "sum", "terms"
_MEASURE_SLACK = 1e-5  # a kernel sums each chunk in order, where torch sums in pairs


def made_up_batch(call: Named, lr: float = 0.1) -> Batch:
    """With a rate, a step and earlier measures under which every element visibly changes."""
    rule, place = call["rule"], call["columns"][0][0].device
    given = torch.full((1, RULES[rule].given), 1.0 if rule == "clip" else 16.0, dtype=torch.float32, device=place)
    steps_done = torch.tensor(3, dtype=torch.int32, device=place)
    settings = {name: float(call["settings"][name]) for name in RULES[rule].settings}
    return Batch(rule, call["columns"], settings, lr, steps_done, given if given.numel() else None)


def results_of(batch: Batch, measures: Tensor) -> list[Tensor]:
    """Each written column, and then each measure. A remainder means something only when joined with its value."""
    rule = RULES[batch.rule]
    written = [torch.cat([tensor.cpu() for tensor in column]) for column in batch.columns[: len(rule.written)]]
    if rule.widens:
        written[-1] = remainders.joined(written[0], written[-1])
    return [*written, *measures.unbind(1)]


def is_never_negative(column: str) -> bool:
    return column in _NEVER_NEGATIVE


def _small_call(call: Named, make: Maker) -> Named:
    rule, rows = RULES[call["rule"]], make.size(len(call["columns"][0]), 7)
    sizes = [*itertools.islice(itertools.chain(_SIZES, itertools.cycle(range(1, 20, 3))), rows)]

    def column(name: str, dtype: torch.dtype) -> list[Tensor]:
        if name in rule.cells:
            return [torch.ones((), dtype=dtype) for _ in sizes]
        if name == "remainder":
            return [torch.zeros(size, dtype=dtype) for size in sizes]
        fill = make.between(0.01, 2) if is_never_negative(name) else make.normal
        return [fill([size]).to(dtype) for size in sizes]

    return {"columns": [column(name, real[0].dtype) for name, real in zip(rule.columns, call["columns"], strict=True)]}


def _slack(call: Named, device: Device) -> float:
    return _MEASURE_SLACK if RULES[call["rule"]].measures else 0.0


OPTIMIZERS = Family("optimizers", _small_call, _slack)
