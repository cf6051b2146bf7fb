"""Ways to make a peer."""

from collections.abc import Callable

import torch
from torch import Tensor


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Inductor at its best: specialised to the one shape that it is about to see."""
    torch.compiler.reset()  # or it stops compiling a function after eight shapes
    return torch.compile(function, dynamic=False, fullgraph=True)
