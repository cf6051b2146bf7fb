"""Tuning from inside a process."""

import numbers
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpex_hidet._ops._core import capture
from hpex_hidet._ops._core.geometry import copy_alike
from hpex_hidet._runtime import plans
from hpex_hidet.tuning import _tuner
from hpex_hidet.tuning._recorder import Recorder
from hpex_hidet.tuning._report import Report


def _check(budget: Any, retune: Any) -> None:
    if budget is not None and (not isinstance(budget, numbers.Real) or isinstance(budget, bool)):
        raise TypeError(f"budget must be a number of seconds or None, got {type(budget).__name__}")
    if budget is not None and not float(budget) > 0:
        raise ValueError(f"budget must be more than 0 seconds, got {budget}")
    if not isinstance(retune, bool):
        raise TypeError(f"retune must be True or False, got {retune!r}")
    if capture.is_under_way():
        raise RuntimeError("kernels cannot be tuned during a graph capture; tune first, and capture afterwards")


@contextmanager
def _random_state_kept() -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            restore.callback(numpy_random.set_state, numpy_random.get_state())
        yield


@contextmanager
def _tuning(budget: float | None, retune: bool, step: Callable[[], object] | None = None) -> Iterator[Report]:
    recorder, report = Recorder("all" if retune else "new"), Report()

    def note(site: Any, origin: Any) -> None:
        def subject_of_users_kernel() -> Any:
            with _random_state_kept():  # its reference may draw numbers
                return origin()

        recorder.note(site, subject_of_users_kernel if callable(origin) else origin)

    with plans.record(note):
        yield report
    if capture.is_under_way():
        warnings.warn("hpex_hidet tunes nothing, as the block ended during a graph capture", stacklevel=3)
    else:
        _tuner.run(recorder.jobs, report, None if budget is None else float(budget), recorder.wanted, step=step)


def autotune(budget: float | None = None, *, retune: bool = False) -> AbstractContextManager[Report]:
    """Records the kernels that the block launches, and tunes them when it ends, which fills in the report.

    The block itself runs once, as usual. Candidates run in another process, on scratch tensors. `budget` is the most
    seconds to spend on them, by each case's share of the time. A case that has a stored result is left as it is, unless
    `retune` is set.
    """
    _check(budget, retune)
    return _tuning(budget, retune)


def _copy(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (copy_alike(tensor) if is_plain else tensor.detach().clone()).requires_grad_(tensor.requires_grad)


def tune(
    function: Callable[..., Any],
    /,
    *args: Any,
    budget: float | None = None,
    retune: bool = False,
    repeatable: bool = False,
    **kwargs: Any,
) -> Report:
    """Tunes the kernels that `function(*args, **kwargs)` launches, as `autotune` does for a block.

    The function is called once, on copies of the tensors among its arguments, and the random state is put back.
    Whatever else it changes, such as an optimizer that it steps, changes as in any one call. If it is
    `repeatable`, it is then called many more times, to time it with the picks and without.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    if not isinstance(repeatable, bool):
        raise TypeError(f"repeatable must be True or False, got {repeatable!r}")
    copies: dict[int, Tensor] = {}  # so that a tensor that is passed twice is still one tensor

    def copy_once(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = _copy(tensor)
        return copies[id(tensor)]

    def step() -> None:
        function(*args, **kwargs)

    _check(budget, retune)
    with _random_state_kept(), _tuning(budget, retune, step if repeatable else None) as report:
        args, kwargs = tree_map_only(Tensor, copy_once, (args, kwargs))
        step()
    return report
