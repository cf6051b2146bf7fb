"""The results have the dtype that all the tensors share, and otherwise float32."""

import functools

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autograd import first_derivative
from hpex_hidet._ops.rms_norm import backward_from_statistics_op, statistics_op


def _common_dtype(**tensors: Tensor) -> torch.dtype:
    for name, tensor in tensors.items():
        checks.is_tensor(name, tensor)
        checks.has_dtype(name, tensor)
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors.values()))


def rms_norm(data_in: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    dtype = _common_dtype(data_in=data_in, gamma=gamma)
    y, inverse_rms = statistics_op(data_in, gamma, checks.real_number("epsilon", epsilon), dtype)
    return y, inverse_rms.to(dtype)


def rms_norm_backward(
    grad_in: Tensor, data_in: Tensor, gamma: Tensor, inverse_rms: Tensor, use_stages: bool, bwd_mode: int
) -> tuple[Tensor, Tensor]:
    """`use_stages` and `bwd_mode` choose among Gaudi's kernels, and have no meaning here."""
    dtype = _common_dtype(grad_in=grad_in, data_in=data_in, gamma=gamma, inverse_rms=inverse_rms)
    return first_derivative(backward_from_statistics_op, grad_in, data_in.to(dtype), gamma.to(dtype), inverse_rms)


# On Gaudi these may approximate. Ours are bound by memory, so that would gain nothing.
rms_norm_fast, rms_norm_fast_backward = rms_norm, rms_norm_backward
