"""Replays a listing on the CPU with no Python between its ops. `replay.cpp` does the work."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs._interpreter.description import described
from hpex_hidet.hpu.graphs._interpreter.library import loaded
from hpex_hidet.hpu.graphs._listing import Listing
from hpex_hidet.hpu.graphs._tape import untracked


def bound(listing: Listing) -> Callable[[Sequence[Tensor]], list[Tensor]] | None:
    """To the launches that our ops have planned by now. None if only Python can make one of its calls."""
    if not (native := loaded()):
        return None
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), untracked():
        return native.bind_replay(described(listing))  # type: ignore[no-any-return]
