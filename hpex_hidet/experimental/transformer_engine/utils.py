"""The scaling state of some tensors, and the names of their slots in it."""

import enum

from torch import Tensor

__all__ = ["FP8BwdTensors", "FP8FwdTensors", "FP8TensorMeta"]


class FP8TensorMeta:
    """It starts with no fields. For k slots and a history of H steps, set those that you need."""

    scale: Tensor
    """float32 `[k]`"""
    scale_inv: Tensor
    """float32 `[k]`"""
    amax_history: Tensor
    """float32 `[H, k]`, a ring"""
    amax_history_index: Tensor
    """int32 `[1]`, the row that was last written"""


class FP8FwdTensors(enum.IntEnum):
    GEMM1_INPUT = 0
    GEMM1_WEIGHT = 1
    GEMM1_OUTPUT = 2
    GEMM2_INPUT = 3
    GEMM2_WEIGHT = 4
    GEMM2_OUTPUT = 5
    GEMM3_INPUT = 6
    GEMM3_WEIGHT = 7
    GEMM3_OUTPUT = 8


class FP8BwdTensors(enum.IntEnum):
    GRAD_OUTPUT1 = 0
    GRAD_INPUT1 = 1
    GRAD_OUTPUT2 = 2
    GRAD_INPUT2 = 3
    GRAD_OUTPUT3 = 4
    GRAD_INPUT3 = 5
