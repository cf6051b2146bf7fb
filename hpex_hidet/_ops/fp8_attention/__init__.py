"""Attention with scales and amaxes. It runs attention's kernels, on FP8 tensors or for a measurement."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.checks import FP8, NAMES
from hpex_hidet._ops._core.family import Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.scales import check_single
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.attention import backward, forward, operands, small_calls
from hpex_hidet._ops.attention.growth import GROWING
from hpex_hidet._ops.attention.operands import Scaling, empty_like_heads
from hpex_hidet._ops.attention.statistics import as_kept_on
from hpex_hidet._ops.fp8_attention import reference
from hpex_hidet._ops.fp8_attention.arguments import Backward, Forward, Measured, Scaled
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import device_for


def _check_scales(call: Scaled) -> None:
    for name, scale in zip(call.SCALES, call.scale_tensors, strict=True):
        check_single(name, scale, call.query)


def _scaling(call: Scaled, dtype: torch.dtype, amaxes: Tensor | None) -> Scaling:
    return Scaling(NAMES[dtype], (*call.scale_tensors, amaxes), call.scale_numbers)


def _allocate(call: Forward) -> Tensor:
    q, dtype = call.query, call.dtype
    call.check(call.causal, (*FP8, *checks.FLOATS))
    _check_scales(call)
    if dtype is not q.dtype and not (q.dtype in FP8 and dtype is torch.bfloat16):
        raise TypeError(f"dtype must be the query's, or bfloat16 for an FP8 query, got {dtype} for {q.dtype}")
    return empty_like_heads(q, call.value.shape[3], dtype)


def _run(device: Device, out: Tensor, call: Forward) -> Repeat | None:
    return forward.run(device, out, operands.Forward.taken_from(call), _scaling(call, call.dtype, None))


def _allocate_measured(call: Measured) -> tuple[Tensor, Tensor, Tensor]:
    out = _allocate(call)
    statistics = out.new_empty((*out.shape[:3], 2) if call.keeps_statistics else 0, dtype=torch.float32)
    return out, out.new_empty(2, dtype=torch.float32), statistics


def _run_measured(device: Device, outputs: tuple[Tensor, ...], call: Measured) -> Repeat | None:
    out, amaxes, statistics = outputs
    scaling, kept = _scaling(call, call.dtype, amaxes.zero_()), statistics if call.keeps_statistics else None
    return forward.run(device, out, operands.Forward.taken_from(call), scaling, kept)


def _measured_in_torch(call: Measured) -> tuple[Tensor, Tensor, Tensor]:
    out, amaxes, natural = reference.measured(*call)
    return out, amaxes, as_kept_on(device_for(out.device), natural, call.attn_mask) if natural.numel() else natural


def _allocate_gradients(call: Backward) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv, _ = backward.allocate(operands.Backward.taken_from(call, keeps_scores=False))
    _check_scales(call)
    return dq, dk, dv, dq.new_empty(1, dtype=torch.float32)


def _run_gradients(device: Device, outputs: tuple[Tensor, ...], call: Backward) -> Repeat | None:
    scaling = _scaling(call, call.query.dtype, outputs[3].zero_())
    return backward.run(device, outputs, operands.Backward.taken_from(call, keeps_scores=False), scaling)


def _allocate_with_scores(call: Backward) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return *_allocate_gradients(call), call.query.new_empty(call.scores_shape, dtype=torch.float32)


def _run_with_scores(device: Device, outputs: tuple[Tensor, ...], call: Backward) -> None:
    dq, dk, dv, amax_ds, dscores = outputs
    scaling = _scaling(call, call.query.dtype, amax_ds.zero_())
    backward.run(device, (dq, dk, dv, dscores), operands.Backward.taken_from(call, keeps_scores=True), scaling)
    dscores.mul_(reference.scale_of_scores(call))


def _forward_results(call: Named, measure: Callable[..., Any]) -> Named:
    """What a backward pass starts from."""
    unquantised = dict(q_scale_o=None, q_scale_o_number=1.0, dtype=call["query"].dtype, keeps_statistics=True)
    output, _, statistics = measure(*Measured.taken_from(Backward(**call), **unquantised))
    return {"output": output, "statistics": statistics}


def _small_call(call: Named, make: Maker) -> Named:
    def by_reference(call: Named, device: Device) -> Named:
        results = _forward_results(call, reference.measured)
        return results | {"statistics": as_kept_on(device, results["statistics"], call["attn_mask"])}

    names = [name for name in call if f"{name}_number" in call]
    scales = {name: make.broadcast(call[name], [], make.between(0.5, 1)) for name in names}
    scales |= {f"{name}_number": 1.0 for name in names}
    return scales | small_calls.small_call(call | scales, make, by_reference)


_FAMILY = small_calls.ATTENTION._replace(
    name="fp8_attention",
    small_call=_small_call,
    rival=lambda call: None,
    made_valid=lambda call: _forward_results(call, measured_op) if "grad" in call else {},
)

output_op = Op("attention_fp8", Forward, _allocate, _run, reference.output, _FAMILY, growing=GROWING)
measured_op: Op[Measured] = Op(
    "attention_fp8_measured",
    Measured,
    _allocate_measured,
    _run_measured,
    reference.measured,
    _FAMILY,
    _measured_in_torch,
    growing=GROWING,
)
"""The output, `[amax_s, amax_o]`, and the statistics if they are kept."""
gradients_op = Op("attention_fp8_backward", Backward, _allocate_gradients, _run_gradients, reference.backward, _FAMILY)
"""The gradients of the dequantised q, k and v, and amax_ds. Its FP8 tensors come widened, but not scaled."""
scores_op = Op(
    "attention_fp8_backward_with_scores",
    Backward,
    _allocate_with_scores,
    _run_with_scores,
    reference.backward_with_scores,
    _FAMILY,
)
"""The same, and then the gradient of the logits."""
