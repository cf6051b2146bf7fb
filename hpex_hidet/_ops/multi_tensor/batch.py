"""A rule with its operands, and the flat lists in which torch's dispatcher carries several of them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.multi_tensor.rules import RULES
from hpex_hidet._ops._core import checks

ARGUMENTS = (
    "Tensor(a!)[] written, Tensor[] read, Tensor?[] steps_done, Tensor?[] rates, Tensor?[] given, "
    "str[] rules, int[] rows, float[] settings"
)


class Batch(NamedTuple):
    """Rows that share a rule and its settings."""

    rule: str
    columns: Sequence[Sequence[Tensor]]
    """In the order of the rule's `columns`."""
    settings: Mapping[str, float] = MappingProxyType({})
    lr: float | Tensor = 0.0
    steps_done: Tensor | None = None
    """An int32 for each row, or one for all, which the caller advances afterwards."""
    given: Tensor | None = None
    """What an earlier pass measured: a row for each of ours, or one for all."""

    @property
    def rows(self) -> int:
        return len(self.columns[0])

    @property
    def device(self) -> torch.device:
        return self.columns[0][0].device

    def with_remainders(self, remainders: Sequence[Tensor]) -> "Batch":
        """For a first column of 16-bit floats, which then loses no update to rounding."""
        written = len(RULES[self.rule].written)
        columns = [*self.columns[:written], remainders, *self.columns[written:]]
        return self._replace(rule=f"{self.rule}_with_remainder", columns=columns)


def _rate(batch: Batch) -> tuple[Tensor | None, float]:
    """A tensor beside the parameters is read by the kernel, so a captured graph sees it change."""
    lr = batch.lr
    if not isinstance(lr, Tensor):
        return None, checks.real_number("lr", lr)
    if lr.numel() != 1:
        raise ValueError(f"lr must be a number or a tensor of one element, got shape {list(lr.shape)}")
    return (lr.float(), 0.0) if lr.device == batch.device else (None, float(lr))


def flatten(batches: Sequence[Batch]) -> tuple[list[Any], ...]:
    written: list[Tensor] = []
    read: list[Tensor] = []
    rates, settings = [], []
    for batch in batches:
        rule, (rate, lr) = RULES[batch.rule], _rate(batch)
        for number, column in enumerate(batch.columns):
            (written if number < len(rule.written) else read).extend(column)
        rates.append(rate)
        settings += [lr, *(checks.real_number(name, batch.settings[name]) for name in rule.settings)]
    steps_done, given = [batch.steps_done for batch in batches], [batch.given for batch in batches]
    rules, rows = [batch.rule for batch in batches], [batch.rows for batch in batches]
    return written, read, steps_done, rates, given, rules, rows, settings


def _take(items: Iterator[Any], count: int) -> list[Any]:
    if len(taken := list(itertools.islice(items, count))) < count:
        raise ValueError("the lists are too short for their rules")
    return taken


def unflatten(*arguments: Sequence[Any]) -> list[Batch]:
    all_written, all_read, all_steps_done, rates, all_given, rules, all_rows, all_settings = arguments
    written, read, numbers, batches = iter(all_written), iter(all_read), iter(all_settings), []
    for steps_done, rate, given, name, rows in zip(all_steps_done, rates, all_given, rules, all_rows, strict=True):
        rule = RULES[name]
        columns = [_take(written if column in rule.written else read, rows) for column in rule.columns]
        lr, *values = _take(numbers, 1 + len(rule.settings))
        settings = dict(zip(rule.settings, values, strict=True))
        batches.append(Batch(name, columns, settings, lr if rate is None else rate, steps_done, given))
    return batches
