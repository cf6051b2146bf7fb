"""optimum-habana's gradient checkpointing works.

It calls a private function of torch's without the argument `early_stop`, which every torch that we support takes
there. The layer's first argument would be taken for it, and backward would recompute with the rest shifted by one.
"""

import inspect
import sys
from typing import Any

import torch.utils.checkpoint

from hpex_hidet.gaudi._patches.replacing import Function, check, wrap

_NAME, _EARLY_STOP = "_checkpoint_without_reentrant_generator", 5
_CALLER = "optimum.habana.transformers.gradient_checkpointing"


def _supplying_early_stop(original: Function) -> Function:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        options, rest = arguments[:_EARLY_STOP], arguments[_EARLY_STOP:]
        if sys._getframe(1).f_globals.get("__name__") == _CALLER and rest and not isinstance(rest[0], bool):
            rest = True, *rest
        return original(*options, *rest, **keywords)

    return wrapper


def install() -> None:
    parameters = list(inspect.signature(getattr(torch.utils.checkpoint, _NAME)).parameters)
    check(parameters[_EARLY_STOP:][:2] == ["early_stop", "args"], f"{_NAME} takes early_stop as its last option")
    wrap(torch.utils.checkpoint, _NAME, _supplying_early_stop)
