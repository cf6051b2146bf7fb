"""A module's state has one slot for each tensor that it casts.

| Tensor | Shape | Holds |
|---|---|---|
| `scales` | float32 `[2, slots]` | The scales, and their inverses |
| `history` | float32 `[slots, length]` | A ring of amaxes for each slot |
| `newest` | int32 `[slots]` | Where each ring was last written |
| `progress` | int64 `[2]` | At `STEPS` the steps so far, and at `DUE` how soon the scales are to be computed anew |
"""

from typing import NamedTuple

from _hpex_kernels.kernel import Kernel, Target

STEPS, DUE = range(2)
NOT_DUE, AT_THE_INTERVAL, AT_ONCE = range(3)

FROM_NEWEST, FROM_LARGEST, AS_GIVEN = range(3)
"""Which amax of its history a slot's scale comes from. `AS_GIVEN` takes the newest entry for the scale itself."""

LARGEST_EXPONENT = 126
"""Between 2^-126 and 2^126, a scale and its inverse are both normal numbers."""


class Problem(NamedTuple):
    """Nothing is fixed at compile time."""


class Schedule(NamedTuple):
    warps: int
    """In the one block, where each takes a slot at a time. The CPU has too little to do for a second thread."""


def _update_space(problem: Problem, target: Target) -> list[Schedule]:
    return [Schedule(1)] if target.is_cpu else [Schedule(warps) for warps in (8, 16, 4, 1)]


def _record_space(problem: Problem, target: Target) -> list[Schedule]:
    return [Schedule(1)]


UPDATE = Kernel("update_scales", _update_space, "delayed_scaling.cpu:update", "delayed_scaling.cuda:update")
RECORD = Kernel("record_amaxes", _record_space, "delayed_scaling.cpu:record", "delayed_scaling.cuda:record")
