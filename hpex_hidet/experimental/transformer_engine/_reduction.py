"""The amaxes of the current step. With several ranks they wait here, so that one collective serves every module."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hpex_hidet._ops._core import capture

Direction = Literal["FWD", "BWD"]


class _Waiting(NamedTuple):
    amaxes: Tensor
    record: Callable[[Tensor], None]


_Queues = dict[tuple[dist.ProcessGroup, torch.device], list[_Waiting]]


class _Thread(threading.local):
    """Threads interleave differently on each rank, so none reduces another's amaxes."""

    def __init__(self) -> None:
        self.queues: _Queues = defaultdict(list)


def _reduce(queues: _Queues) -> None:
    while queues:
        (group, _), waiting = queues.popitem()
        joined = torch.cat([each.amaxes for each in waiting])
        # As integers they keep their order, and a NaN wins whichever rank has it.
        dist.all_reduce(joined.view(torch.int32), dist.ReduceOp.MAX, group)
        for each, amaxes in zip(waiting, joined.split([len(each.amaxes) for each in waiting]), strict=True):
            each.record(amaxes)


class AmaxBuffer:
    """Modules are known by their `id`, so that none is kept alive."""

    def __init__(self) -> None:
        self._thread = _Thread()
        self.reset()

    def reset(self) -> None:
        self._thread.queues.clear()
        self._step, self._is_step_over = 0, True
        self._modules: set[int] = set()
        self._listed: dict[str, dict[int, Tensor]] = defaultdict(dict)

    def contents(self) -> dict[str, list[Tensor]]:
        return {key: list(vectors.values()) for key, vectors in self._listed.items()}

    def enter_module(self, module: int) -> None:
        """A step lasts until the outermost region ends, or until a module runs again."""
        if self._is_step_over or module in self._modules:
            self.reduce()
            self._step, self._is_step_over = self._step + 1, False
            self._modules.clear()
            self._listed.clear()
        self._modules.add(module)

    def end_step(self) -> None:
        self._is_step_over = True

    def show(self, direction: Direction, module: int, amaxes: Tensor) -> None:
        if not capture.is_under_way():  # a graph may keep no tensor outside itself
            self._listed[f"{direction}_AMAX_{self._step}"][module] = amaxes

    def record_later(self, group: dist.ProcessGroup, amaxes: Tensor, record: Callable[[Tensor], None]) -> None:
        self._thread.queues[group, amaxes.device].append(_Waiting(amaxes, record))
        if torch._C._current_graph_task_id() >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(partial(_reduce, self._thread.queues))

    def reduce(self) -> None:
        """Every rank must get here, having run the same modules in the same order."""
        _reduce(self._thread.queues)

    def discard(self) -> None:
        """After an error, when the other ranks may not be at the same place."""
        self._thread.queues.clear()


buffer = AmaxBuffer()
