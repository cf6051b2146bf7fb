"""The backward op, which computes the weights again from the forward pass's statistics."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.attention.schedule import BACKWARD
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.attention import stock
from hpex_hidet._ops.attention.operands import SCHEMA, UNSCALED, Operands, Scaling, empty_like_heads, strides
from hpex_hidet._ops.attention.small_calls import ATTENTION
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._reference import attention as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def allocate(*arguments: Any) -> tuple[Tensor, ...]:
    operands, (out, statistics, grad, causal, _, _, keeps_scores) = Operands(*arguments[:6]), arguments[6:]
    operands.check(causal)
    q, k, v = operands[:3]
    for name, tensor, dtype, channels in (
        ("output", out, q.dtype, v.shape[3]),
        ("grad", grad, q.dtype, v.shape[3]),
        ("statistics", statistics, torch.float32, 2),
    ):
        checks.has_dtype(name, tensor, (dtype,))
        checks.has_shape(name, tensor, (*q.shape[:3], channels))
        checks.is_beside(name, tensor, q)
    wide_dtype = torch.promote_types(q.dtype, torch.float32)
    dscores = q.new_empty(operands.scores_shape if keeps_scores else 0, dtype=wide_dtype)
    return *[empty_like_heads(tensor, tensor.shape[3]) for tensor in (q, k, v)], dscores


def run(device: Device, outputs: tuple[Tensor, ...], *arguments: Any, scaling: Scaling = UNSCALED) -> Launch | None:
    operands, (out, statistics, grad, causal, scale, dropout_p, keeps_scores) = Operands(*arguments[:6]), arguments[6:]
    dq, dk, dv, dscores = outputs
    if not (out.numel() and dv.numel()):
        for output in outputs:
            output.zero_()
        return None
    operands, out, grad = operands.readable(), layout.with_dense_rows(out), layout.with_dense_rows(grad)
    if not dq.numel():  # the heads have no channels, and `readable` gave them one
        dq, dk = torch.empty_like(operands.q), torch.empty_like(operands.k)
    deterministic = not device.target.is_cpu and torch.are_deterministic_algorithms_enabled()
    problem = operands.problem(device, causal, out, grad, dq, dk, dv)
    problem = problem._replace(
        keeps="scores" if keeps_scores else None, deterministic=deterministic, scaled_to=scaling.dtype
    )

    sizes = operands.sizes
    chosen = plan(BACKWARD, problem, device, sizes)
    splits = chosen.schedule.splits(sizes, device.processors())
    scratch = out.new_empty(chosen.schedule.scratch_floats(problem, sizes, splits), dtype=torch.float32)
    inputs = *operands[:4], out, *operands[4:], statistics.contiguous(), grad
    tensors = *inputs, dq, dk, dv, dscores.zero_() if keeps_scores else None, scratch, *scaling.tensors
    forward_scalars = *sizes, *strides(*operands[:4]), *operands.last_scalars(out, scale, dropout_p)
    scalars = *forward_scalars, *strides(grad, dq, dk, dv), splits, *scaling.numbers
    return Launch(chosen, tensors, scalars, scratch, zeroed=dscores if keeps_scores else scaling.amaxes)


gradients_op = define(
    f"attention_backward({SCHEMA}, Tensor output, Tensor statistics, Tensor grad, bool causal, float scale,"
    " float dropout_p, bool keeps_scores) -> (Tensor, Tensor, Tensor, Tensor)",
    allocate,
    run,
    reference.backward,
    ATTENTION,
    stock=stock.backward,
)
