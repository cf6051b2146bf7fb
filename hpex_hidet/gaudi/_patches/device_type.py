"""To the program, the card's `device.type` is "hpu". That is how Gaudi code chooses its fused kernels."""

import sys
from typing import Any

import torch

from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._alias import real_type
from hpex_hidet.gaudi._patches.replacing import assign_in_builtin_type
from hpex_hidet.hpu._untraced import never_compiled

_true_type = torch.device.type.__get__  # type: ignore[attr-defined]


def _answer(truth: str, question: _callers.Question) -> str:
    if truth != real_type("hpu"):
        return truth
    # Where the card is the host, it is the CPU too; under `gpu_migration`, it is CUDA too.
    for name in ("cpu", "cuda"):
        if name in question.compared_with and (name == truth == "cpu" or name in _callers.card_names):
            return "hpu" if "hpu" in question.compared_with else name
    return "hpu"


class _TypeByCaller:
    """Not a `property`, whose getter dynamo would trace, from torch 2.14, in place of asking it."""

    @never_compiled
    def __get__(self, device: torch.device | None, owner: type | None = None) -> Any:
        if device is None:
            return self
        truth, asker = _true_type(device), sys._getframe().f_back
        question = asker and _callers.question(asker, "type")
        return _answer(truth, question) if question else truth


def install() -> None:
    if _callers.allowlist:
        assign_in_builtin_type(torch.device, "type", _TypeByCaller())
