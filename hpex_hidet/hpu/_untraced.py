"""Keeping `torch.compile` out of code that acts on the card, where tracing would skip or repeat the act."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Target = TypeVar("Target")
Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Dynamo compiles each frame outside torch that it meets. This keeps it out of one, at no cost to eager calls."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def untraced(target: Target) -> Target:
    """Makes a function, or each method of a class, break the graph and run as it is.

    This is what `torch.compiler.disable` does, but with no wrapper and without the second it takes to import Dynamo.
    """
    for member in vars(target).values() if inspect.isclass(target) else [target]:
        if inspect.isfunction(member):
            member._torchdynamo_disable = True  # type: ignore[attr-defined]
            never_compiled(member)
    return target
