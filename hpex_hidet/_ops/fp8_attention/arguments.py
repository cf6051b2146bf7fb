"""Each of the six scales is a number times a tensor, if it has one. `attention/problem.py` says what they multiply."""

from typing import ClassVar

import torch
from torch import Tensor

from hpex_hidet._ops.attention.operands import Operands

_SHARED_SCALES = "d_scale_q", "d_scale_k", "d_scale_v", "q_scale_s", "d_scale_s"


class Scaled(Operands):
    SCALES: ClassVar[tuple[str, ...]]

    @property
    def scale_tensors(self) -> list[Tensor | None]:
        return [getattr(self, name) for name in self.SCALES]

    @property
    def scale_numbers(self) -> list[float]:
        return [getattr(self, f"{name}_number") for name in self.SCALES]


class Forward(Scaled):
    SCALES = *_SHARED_SCALES, "q_scale_o"

    d_scale_q: Tensor | None
    d_scale_k: Tensor | None
    d_scale_v: Tensor | None
    q_scale_s: Tensor | None
    d_scale_s: Tensor | None
    q_scale_o: Tensor | None
    causal: bool
    scale: float
    dropout_p: float
    d_scale_q_number: float
    d_scale_k_number: float
    d_scale_v_number: float
    q_scale_s_number: float
    d_scale_s_number: float
    q_scale_o_number: float
    dtype: torch.dtype


class Measured(Forward):
    keeps_statistics: bool


class Backward(Scaled):
    SCALES = *_SHARED_SCALES, "d_scale_do"

    output: Tensor
    statistics: Tensor
    grad: Tensor
    d_scale_q: Tensor | None
    d_scale_k: Tensor | None
    d_scale_v: Tensor | None
    q_scale_s: Tensor | None
    d_scale_s: Tensor | None
    d_scale_do: Tensor | None
    causal: bool
    scale: float
    dropout_p: float
    d_scale_q_number: float
    d_scale_k_number: float
    d_scale_v_number: float
    q_scale_s_number: float
    d_scale_s_number: float
    d_scale_do_number: float
