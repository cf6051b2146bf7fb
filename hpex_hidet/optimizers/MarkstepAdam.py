from typing import Any

import torch

from hpex_hidet.optimizers._base import Closure
from hpex_hidet.optimizers._torch_adam import TorchAdam

__all__ = ["Adam"]


class Adam(TorchAdam, torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments, maths and state.

    `foreach`, `fused` and `capturable` have no meaning here: a step is always fused and can always be captured.
    """

    def step(self, closure: Closure = None) -> Any:
        return self._step(closure)
