"""What a recogniser offers in place of some nodes."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch.fx import Node

Kind = Literal[
    "activation",
    "attention",
    "cross_entropy",
    "gate",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "residual",
    "rms_norm",
    "rope",
    "written-out attention",
]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

STAND_INS: set[Callable[..., Any]] = set()


def stand_in_under_autocast(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    STAND_INS.add(function)
    return function


def stand_in(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Marks a function that graphs may call, and that takes any strides. AOTAutograd traces it down to our ops.

    Its dtypes come from the nodes that it replaces, so autocast has had its say.
    """

    @functools.wraps(function)
    def without_autocast(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with torch._C._DisableAutocast():
            return function(*arguments, **keywords)

    return stand_in_under_autocast(without_autocast)


class Step:
    """A call that is not in the graph yet. Its arguments are nodes, constants and other steps."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def operands(self) -> list[Node]:
        found: list[Node] = []
        for argument in self.arguments:
            if isinstance(argument, Step):
                found += argument.operands()
            else:
                torch.fx.map_arg(argument, found.append)
        return found


class Replacement(NamedTuple):
    kind: Kind
    step: Step
    """Gives the value of the last node. Its first operand is the one whose rows the op works on."""
    nodes: Collection[Node]
    """They all go, so nothing else may use them."""
    second: Node | None = None
    """One of them that others may use, as the step gives its value too."""
    draws: bool = False
    """Whether it takes random numbers."""


Recogniser = Callable[[Node], Iterator[Replacement]]
"""Gives what could compute a node, the best first."""
