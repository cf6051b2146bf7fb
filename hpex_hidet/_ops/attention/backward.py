"""The backward op, which computes the weights again from the forward pass's statistics."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.attention.schedule import BACKWARD
from hpex_hidet._ops._core import checks, fallback, layout
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.attention import isolation, reference, stock
from hpex_hidet._ops.attention.operands import (
    UNSCALED,
    AnyBackward,
    Backward,
    ExtendedBackward,
    Scaling,
    empty_like_heads,
    parameters,
    problem_of,
)
from hpex_hidet._ops.attention.small_calls import ATTENTION
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def allocate(call: AnyBackward) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call.check(call.causal)
    q, k, v = call.query, call.key, call.value
    for name, tensor, dtype, channels in (
        ("output", call.output, q.dtype, v.shape[3]),
        ("grad", call.grad, q.dtype, v.shape[3]),
        ("statistics", call.statistics, torch.float32, 2),
    ):
        checks.has_dtype(name, tensor, (dtype,))
        checks.has_shape(name, tensor, (*q.shape[:3], channels))
        checks.is_beside(name, tensor, q)
    wide_dtype = torch.promote_types(q.dtype, torch.float32)
    dq, dk, dv = (empty_like_heads(tensor, tensor.shape[3]) for tensor in (q, k, v))
    return dq, dk, dv, q.new_empty(call.scores_shape if call.keeps_scores else 0, dtype=wide_dtype)


def _allocate_extended(call: ExtendedBackward) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The last is the sinks' gradient, or empty."""
    dq, dk, dv, dscores = allocate(call)
    return dq, dk, dv, dscores, dscores.new_empty(0 if call.sinks is None else call.sinks.shape)


def run(device: Device, outputs: tuple[Tensor, ...], call: AnyBackward, scaling: Scaling = UNSCALED) -> Repeat | None:
    if not (call.output.numel() and outputs[2].numel()):
        for output in outputs:
            output.zero_()
        return None
    again = _launch(device, outputs, call, scaling)
    if not isolation.is_left_to_host(device, call, scaling):
        return again
    _mend(device, type(call), outputs, *call)
    return again._replace(mend=partial(_mend, device, type(call)))


def _mend(device: Device, kind: type[AnyBackward], outputs: tuple[Tensor, ...], *arguments: Any) -> None:
    def differentiate(call: AnyBackward) -> tuple[Tensor, ...]:
        _launch(device, outputs, call, UNSCALED)
        return outputs

    if isolation.has_nan(*outputs[:3], *outputs[4:]):
        fallback.copy_results(outputs, isolation.backward(differentiate, kind(*arguments)))


def _launch(device: Device, outputs: tuple[Tensor, ...], call: AnyBackward, scaling: Scaling) -> Repeat:
    dq, dk, dv, dscores = outputs[:4]
    call, out, grad = call.readable(), layout.with_dense_rows(call.output), layout.with_dense_rows(call.grad)
    if not dq.numel():  # the heads have no channels, and `readable` gave them one
        dq, dk = torch.empty_like(call.query), torch.empty_like(call.key)
    deterministic = not device.target.is_cpu and torch.are_deterministic_algorithms_enabled()
    problem = problem_of(call, device, call.causal, out, grad, dq, dk, dv)
    problem = problem._replace(
        keeps="scores" if call.keeps_scores else None, deterministic=deterministic, scaled_to=scaling.dtype
    )

    sizes, kept = call.sizes, dscores.zero_() if call.keeps_scores else None
    chosen = plan(BACKWARD, problem, device, sizes)
    splits = chosen.schedule.splits(sizes, device.processors())
    scratch = out.new_empty(chosen.schedule.scratch_floats(problem, sizes, splits), dtype=torch.float32)
    tensors, scalars = parameters(call, scaling, out=out, grad=grad, dq=dq, dk=dk, dv=dv)
    tensors |= dict(statistics=call.statistics.contiguous(), dscores=kept, scratch=scratch)
    tensors["dsinks"] = None if call.sinks is None else outputs[4]
    launch = chosen.launch(**tensors, **scalars, splits=splits)
    return Repeat(launch, scratch, zeroed=scaling.amaxes if kept is None else kept)


gradients_op = Op("attention_backward", Backward, allocate, run, reference.backward, ATTENTION, stock.backward)
extended_gradients_op = Op(
    "attention_extended_backward",
    ExtendedBackward,
    _allocate_extended,
    run,
    reference.extended_backward,
    ATTENTION,
    stock.backward,
)
