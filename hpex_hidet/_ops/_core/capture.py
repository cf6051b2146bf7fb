"""Keeping host bookkeeping out of graphs, which would replay it wrongly."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

never_traced = _disable_dynamo
"""`torch.compiler.disable`, without the second that it takes to import the compiler."""

USES_THE_HOST = (torch.Tag.cudagraph_unsafe,)
"""The tags of an op that reads a tensor on the host, uploads one, or keeps one for later calls.

Inductor's `reduce-overhead` mode runs such an op between its CUDA graphs. They replay on inputs of their own, and reuse
all that was allocated inside them.
"""


class Tape(TorchDispatchMode):
    """Records an HPU graph. Unlike in a CUDA capture, the ops run as they are recorded."""

    is_paused = False

    def refuse(self, message: str) -> None:
        """Raises, unless the recorded code can go on running uncaptured."""
        raise NotImplementedError


def current_tape() -> Tape | None:
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ()
    return next((mode for mode in modes if isinstance(mode, Tape)), None)


def is_under_way() -> bool:
    return current_tape() is not None or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def refuse(what: str, why: str) -> None:
    if is_under_way():
        message = f"{what} cannot be captured in a graph, as {why}"
        if (tape := current_tape()) is None:
            raise RuntimeError(message)
        tape.refuse(message)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps work off the tape. A check of host values needs this, or its function could not be captured."""
    if (tape := current_tape()) is None:
        yield
        return
    was_paused, tape.is_paused = tape.is_paused, True
    try:
        yield
    finally:
        tape.is_paused = was_paused


@contextmanager
def only_once(what: str, why: str) -> Iterator[None]:
    """For work that replays must not repeat. A tape leaves it out, and a CUDA capture, which cannot, is refused."""
    if current_tape() is None:
        refuse(what, why)
    with unrecorded():
        yield
