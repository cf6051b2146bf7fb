"""The program has its own view of `torch.cuda`, in which there is no GPU, as on a Gaudi. Torch keeps the real one."""

import sys
from types import ModuleType
from typing import Any

import torch

from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._patches.replacing import Function, assign, wrap
from hpex_hidet.hpu._untraced import never_compiled

# Gaudi scripts replace these with functions that do nothing, which would break torch's own use of the GPU.
_OVERWRITTEN = ("current_device", "set_device")


class _ProgramsView:
    """An attribute of `torch.cuda` that has another value for the program."""

    def __init__(self, name: str, value: object) -> None:
        self.name, self.value = name, value

    @never_compiled
    def __get__(self, module: ModuleType | None, owner: type) -> Any:
        if module is None:
            return self
        return self.value if _callers.sees_a_gaudi(sys._getframe(1).f_globals) else vars(module)[self.name]

    def __set__(self, module: ModuleType, value: object) -> None:
        vars(module)[self.name] = value


class _CudaModule(ModuleType):
    @never_compiled
    def __setattr__(self, name: str, value: object) -> None:
        if name in _OVERWRITTEN and _callers.sees_a_gaudi(sys._getframe(1).f_globals):
            show_to_program(name, value)
        else:
            super().__setattr__(name, value)


def show_to_program(name: str, value: object) -> None:
    setattr(_CudaModule, name, _ProgramsView(name, value))


def _is_available(original: Function) -> Function:
    def wrapper() -> bool:
        asker = sys._getframe().f_back
        return "cuda" in _callers.card_names if asker and _callers.question(asker, "is_available") else original()

    return wrapper


def install() -> None:
    if _callers.allowlist:
        wrap(torch.cuda, "is_available", _is_available)
        assign(torch.cuda, "__class__", _CudaModule)
