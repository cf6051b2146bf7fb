"""Imports Hidet into the user's process, and undoes what that does to the process."""

import functools
import importlib
import multiprocessing
import resource
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

VERSION = "0.6.1"

lock = threading.RLock()
"""Hidet keeps its modules, names and primitives in globals."""

Made = TypeVar("Made")


def scripted(factory: Callable[..., Made]) -> Callable[..., Made]:
    """For a factory of Hidet Script functions, which are slow to make and use parts of `ast` that warn."""

    @functools.cache
    def make(*arguments: Any) -> Made:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return factory(*arguments)

    return make


def _import_without_side_effects() -> None:
    start_method = multiprocessing.get_start_method(allow_none=True)
    recursion_limit, stack_limits = sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK)
    try:
        # Hidet makes semaphores, which under any other start method would start a process to track them.
        multiprocessing.set_start_method("fork", force=True)
        with warnings.catch_warnings(action="ignore"):
            found = importlib.import_module("hidet").__version__
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        sys.setrecursionlimit(recursion_limit)
        resource.setrlimit(resource.RLIMIT_STACK, stack_limits)
    if found != VERSION:
        raise ImportError(f"hpex_hidet.script needs Hidet {VERSION}, found {found}")
    with warnings.catch_warnings(action="ignore"):  # from Python 3.12, Hidet's use of `ast` is deprecated
        for module in ("lowering.lower", "lowering.printers"):
            importlib.import_module(f"hpex_hidet._runtime.{module}")


_import_without_side_effects()
