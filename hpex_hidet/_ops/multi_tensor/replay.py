"""A rule's call as plain data: its name, its columns' dtypes, its tensors' sizes and its settings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.multi_tensor.rules import RULES
from _hpex_kernels.multi_tensor.schedule import MULTI_TENSOR, problem_for
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops._core.geometry import Noise, count_from, dtype_name
from hpex_hidet._ops.multi_tensor import reference, validation
from hpex_hidet._ops.multi_tensor.small_calls import is_never_negative, made_up_batch
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.recording import Site

_MOST_ELEMENTS = 1 << 28  # a second copy of a larger model may not fit beside the first
_ONLY_SCALING = "clip", "lars_skipped"


class RuleReplay:
    @staticmethod
    def describe(op: Any, call: Named) -> tuple[Any, ...]:
        dtypes, sizes = tuple(column[0].dtype for column in call["columns"]), map(Tensor.numel, call["columns"][0])
        return call["rule"], dtypes, tuple(sizes), tuple(call["settings"].values())

    def __init__(self, op: Any, described: Sequence[Any]) -> None:
        self._op, (self._name, self._dtypes, sizes, settings) = op, described
        self._rule, self._sizes = RULES[self._name], [*map(count_from, sizes)]
        fits = len(self._dtypes) == len(self._rule.columns) and len(settings) == len(self._rule.settings)
        if not (fits and sizes and {*self._dtypes} <= {*validation.NAMES}):
            raise ValueError(f"the operands do not fit the rule {self._name}")
        self._settings = dict(zip(self._rule.settings, map(float, settings), strict=True))
        self.parts, streams = max(ceil_div(sum(sizes), _MOST_ELEMENTS), 1), len(self._rule.streams)
        self.nbytes = sum(sizes) * sum(dtype.itemsize for dtype in self._dtypes[:streams])
        self.work = self.nbytes * (1 + len(self._rule.written) / streams)

    @property
    def label(self) -> str:
        names, count = "/".join(dict.fromkeys(map(dtype_name, self._dtypes))), len(self._sizes)
        note = f", timed on 1/{self.parts} of each" if self.parts > 1 else ""
        return f"{self._name}, {sum(self._sizes):,} {names} in {count} {'tensor' if count == 1 else 'tensors'}{note}"

    def sites(self, place: torch.device) -> list[Site]:
        """Found without tensors, which might not fit on the device."""
        device: Any = plans.device_for(place)
        problem = problem_for(self._name, tuple(map(dtype_name, self._dtypes)), len(self._sizes), device.target)
        return [Site(MULTI_TENSOR, problem, device, (len(self._sizes), sum(self._sizes)))]

    def scratch(self, place: torch.device) -> "_RuleScratch":
        noise, sizes = Noise(place), [ceil_div(size, self.parts) for size in self._sizes]

        def column(name: str, dtype: torch.dtype) -> list[Tensor]:
            if name in self._rule.cells:
                return [torch.ones((), dtype=dtype, device=place) for _ in sizes]
            if name == "remainder":
                return [torch.zeros(size, dtype=dtype, device=place) for size in sizes]
            return [noise.take(size, dtype, is_never_negative(name)) for size in sizes]

        columns = [*map(column, self._rule.columns, self._dtypes)]
        return _RuleScratch(self._op, {"rule": self._name, "columns": columns, "settings": self._settings})


class _RuleScratch:
    def __init__(self, op: Any, call: Named) -> None:
        self.op, self.call = op, call
        # Scaled down at every timed call, gradients would soon be subnormal, and slow.
        self._batch = made_up_batch(call, lr=0.999) if call["rule"] in _ONLY_SCALING else made_up_batch(call)

    def start(self) -> None:
        self.op.apply(self._batch)

    def results(self) -> list[Tensor]:
        """None, as it works in place on tensors that may be too large to copy."""
        return []

    def in_torch(self) -> Callable[[], object]:
        """Torch's fused AdamW for the rules that it can stand for, since the reference is many times slower."""
        columns = self._batch.columns
        lists = columns[0], columns[-1], *columns[1:3]
        if not self.call["rule"].startswith("adamw") or len({tensors[0].dtype for tensors in lists}) > 1:
            return functools.partial(reference.apply, *self._batch)
        steps = [torch.ones((), device=param.device) for param in columns[0]]
        settings: Named = dict(lr=1e-3, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8, amsgrad=False)
        return functools.partial(torch._fused_adamw_, *map(list, lists), [], steps, **settings, maximize=False)
