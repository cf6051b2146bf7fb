"""Autocast on CUDA widens torch's exp and rsqrt as it does softmax, and leaves sqrt alone."""

from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype
from hpex_hidet._ops.fast_math import forward_op


def exp_fast_math(self: Tensor) -> Tensor:
    checks.is_tensor("self", self)
    return forward_op(self, "exp", reduction_dtype(self))


def sqrt_fast_math(self: Tensor) -> Tensor:
    checks.is_tensor("self", self)
    return forward_op(self, "sqrt", self.dtype)


def rsqrt_fast_math(self: Tensor) -> Tensor:
    checks.is_tensor("self", self)
    return forward_op(self, "rsqrt", reduction_dtype(self))
