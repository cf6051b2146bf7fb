"""The dispatcher leaves out trailing arguments that have their defaults, so those are repeated here."""

import math

import torch
from torch import Tensor

from hpex_hidet._ops import masked_softmax
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype
from hpex_hidet._ops.masked_softmax import call
from hpex_hidet._ops.softmax import forward_op
from hpex_hidet.gaudi._operators.fp8_results import rounded, wide, widened


def custom_softmax(input: Tensor, flavor: int) -> Tensor:
    checks.is_tensor("input", input)
    if flavor not in (0, 1, 2):
        raise ValueError(f"flavor must be 0, 1 or 2, got {flavor}")
    return forward_op(input, reduction_dtype(input), bool(flavor))


def ragged_softmax(self: Tensor, dim: int, half_to_float: bool, valid_count: Tensor) -> Tensor:
    return call.ragged("self", self, dim, half_to_float, valid_count)[0]


def scaled_masked_softmax(input: Tensor, mask: Tensor, scale: float) -> Tensor:
    call.check_input("input", input)
    checks.is_tensor("mask", mask)
    scale = checks.real_number("scale", scale)
    return masked_softmax.forward_op(input, mask, None, None, scale, False, reduction_dtype(input))


def _checked_scale(self: Tensor, inv_scale_attn: float) -> float:
    call.check_input("self", self, is_matrix=True)
    return checks.real_number("inv_scale_attn", inv_scale_attn)


def scaled_triangular_softmax(
    self: Tensor, inv_scale_attn: float, exp_sum_recpr: Tensor | None = None, max: Tensor | None = None
) -> Tensor:
    """The kernel reads a row once with or without the retained statistics, so it finds them again."""
    scale = _checked_scale(self, inv_scale_attn)
    for name, retained in (("exp_sum_recpr", exp_sum_recpr), ("max", max)):
        if retained is not None:
            checks.has_shape(name, retained, (*self.shape[:-1], 1))
            checks.needs_no_gradient(name, retained)
    return masked_softmax.forward_op(self, None, None, None, scale, True, reduction_dtype(self))


def scaled_triangular_softmax_retain(self: Tensor, inv_scale_attn: float) -> tuple[Tensor, Tensor, Tensor]:
    scale = _checked_scale(self, inv_scale_attn)
    y, statistics = masked_softmax.statistics_op(self, None, None, None, scale, True, reduction_dtype(self))
    return y, statistics[..., :1], statistics[..., 1:]


def scaled_masked_triangular_softmax(
    self: Tensor,
    start_end: Tensor,
    inv_scale_attn: float,
    grouped_batch_size: int,
    use_max: bool,
    mode: int,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`use_max` and `mode` trade accuracy for speed on Gaudi. Here the result is always the accurate one."""
    if out_dtype is None and self.dtype in checks.FP8:
        out_dtype = self.dtype
    scale = _checked_scale(self := widened(self), inv_scale_attn)
    call.check_bounds("start_end", start_end, self)
    x, dtype = call.with_result_dtype("out_dtype", self, out_dtype and wide(out_dtype))
    *leading, queries, keys = x.shape
    if grouped_batch_size < 1 or (matrices := math.prod(leading)) % grouped_batch_size:
        raise ValueError(
            f"grouped_batch_size must divide the number of matrices, {math.prod(leading)}, got {grouped_batch_size}"
        )
    groups = matrices // grouped_batch_size
    if start_end.shape != (groups, 2) and start_end.shape != (2 * groups,):
        raise ValueError(f"start_end must have shape {[groups, 2]} or {[2 * groups]}, got {list(start_end.shape)}")
    starts, ends = start_end.reshape(groups, 1, 1, 1, 2).unbind(-1)
    grouped = x.reshape(groups, grouped_batch_size, queries, keys)
    y = masked_softmax.forward_op(grouped, None, starts, ends, scale, bool(queries != 1), dtype)
    return rounded(y, out_dtype or dtype).view(x.shape)
