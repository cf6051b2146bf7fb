"""Python that a kernel calls on constants runs at compile time, so a random number or the time would be one too."""

import datetime
import functools
import os
import pickle
import random
import time
import uuid
from typing import Any

import numpy
import torch

from hpex_hidet.script._errors import Mistake

_GENERATORS = random.Random, numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator
_CLOCKS = "time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"
_CHANGEABLE = [
    *(getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")),
    *(time.localtime, time.gmtime, datetime.datetime.now, datetime.datetime.today, datetime.date.today),
    *(os.urandom, uuid.uuid1, uuid.uuid4),
]
_REPEATS = 16
"""Enough to catch a helper that tosses a coin of its own."""


def _mistake(function: Any) -> Mistake:
    return Mistake(
        f"{getattr(function, '__name__', 'this function')}() gives another value each time, and would run only at "
        "compile time, for all workers; pass the value as an argument, or use script.rand"
    )


def refuse_impure(function: Any) -> None:
    is_method_of_generator = isinstance(getattr(function, "__self__", None), _GENERATORS)
    if is_method_of_generator or any(type(function) is type(known) and function == known for known in _CHANGEABLE):
        raise _mistake(function)


def _states(call: functools.partial[Any]) -> tuple[Any, ...]:
    """Of the three global generators, and of any that is passed."""
    given = [item for item in (*call.args, *call.keywords.values()) if isinstance(item, torch.Generator)]
    of_torch = [generator.get_state().tolist() for generator in (torch.default_generator, *given)]
    return random.getstate(), pickle.dumps(numpy.random.get_state()), of_torch


def call_pure(call: functools.partial[Any]) -> Any:
    """Refuses a call that draws from a generator, however deep inside, or that gives different numbers."""
    if str(getattr(call.func, "__module__", "")).partition(".")[0] in ("math", "builtins", "_operator", "hpex_hidet"):
        return call()
    for _ in range(3):  # another thread may have drawn meanwhile
        before, value = _states(call), call()
        if _states(call) == before:
            break
    else:
        raise _mistake(call.func)
    if isinstance(value, int | float | numpy.number):
        deadline = time.perf_counter() + 0.01
        for _ in range(_REPEATS):
            if repr(call()) != repr(value):
                raise _mistake(call.func)
            if time.perf_counter() > deadline:
                break
    return value
