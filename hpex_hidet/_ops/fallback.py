"""Running an op's reference, where there is no kernel."""

import warnings
from typing import Any

from torch import Tensor

from hpex_hidet._runtime import events, settings

_warned: set[events.FellBack] = set()


def report(fallback: events.FellBack) -> None:
    if settings.strict():
        raise RuntimeError(f"{fallback.op} would run in plain PyTorch, as {fallback.reason}; HPEX_HIDET_STRICT is set")
    events.publish(fallback)
    if fallback not in _warned:
        _warned.add(fallback)
        warnings.warn(f"hpex_hidet runs {fallback.op} in plain PyTorch, as {fallback.reason}", stacklevel=1)


def copy_results(outputs: Any, results: Any) -> None:
    if outputs is None:  # the reference has changed its arguments in place
        return
    if isinstance(outputs, Tensor):
        outputs, results = [outputs], [results]
    for output, result in zip(outputs, results, strict=True):
        (output if output.numel() else output.resize_(result.shape)).copy_(result)
