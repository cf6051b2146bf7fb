"""What torch's distributed code wants of an optimizer, where it does not tell it."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

_STATE_DICTS = "torch.distributed.checkpoint.state_dict"


def _variables(module: str, name: str) -> Iterator[Any]:
    """Of that name, in each function of the module that is calling us."""
    if module in sys.modules:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals is vars(sys.modules[module]):
                yield frame.f_locals.get(name)


def sharding_optimizer() -> Optimizer | None:
    """The `ZeroRedundancyOptimizer` that is constructing its local optimizer, to which it hands nothing of itself."""
    owners = _variables("torch.distributed.optim.zero_redundancy_optimizer", "self")
    return next((owner for owner in owners if isinstance(owner, Optimizer)), None)


def wants_distributed_state() -> bool:
    return any(_variables(_STATE_DICTS, "info"))


def wants_flat_state() -> bool:
    """Such a state dict holds only numbers and tensors. Torch's optimizers refuse ours, which lacks their keys."""
    options = _variables(_STATE_DICTS, "info")
    return any(getattr(each, "flatten_optimizer_state_dict", False) for each in options)
