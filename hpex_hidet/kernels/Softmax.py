from typing import Any

from torch import Tensor

from hpex_hidet._ops._core.autocast import reduction_dtype
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.masked_softmax import backward_op, call, forward_op

__all__ = ["RaggedSoftmax", "triu_masked_softmax"]


class RaggedSoftmax(Function):
    """`RaggedSoftmax.apply(input, dim, half_to_float, valid_count)` is softmax over the first `valid_count[r]` entries
    of each row r along `dim`. The others are 0, whatever the input holds there.

    `valid_count` is flat, or has the input's axes without `dim`. With `half_to_float` the result is float32.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, half_to_float: bool, valid_count: Tensor) -> Tensor:
        y, ends = call.ragged("input", input, dim, half_to_float, valid_count)
        ctx.save_for_backward(y, ends)
        ctx.dim, ctx.input_dtype = int(dim), input.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, ends = ctx.saved_tensors
        rows = grad.movedim(ctx.dim, -1), y.movedim(ctx.dim, -1)
        dx = first_derivative(backward_op, *rows, None, ends, 1.0, False, ctx.input_dtype)
        return gradients_for(ctx, dx.movedim(-1, ctx.dim))


def triu_masked_softmax(input: Tensor) -> Tensor:
    """Row i of each matrix is a softmax over its columns 0 to i, and 0 above the diagonal."""
    call.check_input("input", input, is_matrix=True)
    return forward_op(input, None, None, None, 1.0, True, reduction_dtype(input))
