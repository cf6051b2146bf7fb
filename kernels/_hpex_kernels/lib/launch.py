"""Values that the host works out from a stage's parameters at each launch."""

from collections.abc import Sequence

from hidet.ir.expr import Expr, Var
from hidet.lang import i64, u8

PROCESSORS = Var("processors", i64)
"""The GPU's multiprocessors. Only the size of a grid may use it."""


class TensorMap(Var):
    """A tensor as the copy engine sees it. A stage that names one gets it as a further parameter, of type `~u8`.

    `start` is a parameter, and the rest are expressions of parameters. The innermost axis comes first, and strides
    are in bytes.
    """

    def __init__(self, start: Var, sizes: Sequence[Expr], strides: Sequence[Expr], box: Sequence[int]):
        super().__init__(f"{start.hint}_map", ~u8)
        self.start, self.axes = start, (sizes, strides, box)
