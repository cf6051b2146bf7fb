"""The ops with scales and amaxes. They run the same kernels as the others, on FP8 tensors or for a measurement.

Each of their six scales is a number times a tensor, if it has one. `attention/problem.py` says what they multiply.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops import checks
from hpex_hidet._ops.attention import backward, forward
from hpex_hidet._ops.attention.growth import GROWING
from hpex_hidet._ops.attention.operands import NAMES, SCHEMA, Operands, Scaling, empty_like_heads
from hpex_hidet._ops.attention.small_calls import FP8_ATTENTION
from hpex_hidet._ops.attention.statistics import as_kept_on
from hpex_hidet._ops.checks import FP8
from hpex_hidet._ops.fp8_scales import check_single
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._reference import fp8_attention as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import device_for

_SHARED_SCALES = "d_scale_q", "d_scale_k", "d_scale_v", "q_scale_s", "d_scale_s"
_FORWARD_SCALES, _BACKWARD_SCALES = (*_SHARED_SCALES, "q_scale_o"), (*_SHARED_SCALES, "d_scale_do")


def _schema_of(scales: Sequence[str]) -> str:
    tensors, numbers = (f"Tensor? {name}" for name in scales), (f"float {name}_number" for name in scales)
    return ", ".join([*tensors, "bool causal, float scale, float dropout_p", *numbers])


def _check_scales(names: Sequence[str], scales: Sequence[Tensor | None], q: Tensor) -> None:
    for name, scale in zip(names, scales, strict=True):
        check_single(name, scale, q)


def _allocate(*arguments: Any) -> Tensor:
    operands, causal, dtype = Operands(*arguments[:6]), arguments[12], arguments[21]
    q = operands.q
    operands.check(causal, (*FP8, *checks.FLOATS))
    _check_scales(_FORWARD_SCALES, arguments[6:12], q)
    if dtype is not q.dtype and not (q.dtype in FP8 and dtype is torch.bfloat16):
        raise TypeError(f"dtype must be the query's, or bfloat16 for an FP8 query, got {dtype} for {q.dtype}")
    return empty_like_heads(q, operands.v.shape[3], dtype)


def _scaling(arguments: Sequence[Any], amaxes: Tensor | None) -> Scaling:
    return Scaling(NAMES[arguments[21]], (*arguments[6:12], amaxes), arguments[15:21])


def _run(device: Device, out: Tensor, *arguments: Any) -> Launch | None:
    return forward.run(device, out, Operands(*arguments[:6]), arguments[12:15], _scaling(arguments, None))


def _allocate_measured(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, keeps_statistics = _allocate(*arguments), arguments[22]
    statistics = out.new_empty((*out.shape[:3], 2) if keeps_statistics else 0, dtype=torch.float32)
    return out, out.new_empty(2, dtype=torch.float32), statistics


def _run_measured(device: Device, outputs: tuple[Tensor, ...], *arguments: Any) -> Launch | None:
    (out, amaxes, statistics), keeps_statistics = outputs, arguments[22]
    call = Operands(*arguments[:6]), arguments[12:15], _scaling(arguments, amaxes.zero_())
    return forward.run(device, out, *call, statistics if keeps_statistics else None)


def _measured_in_torch(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    (out, amaxes, natural), mask = reference.measured(*arguments), arguments[3]
    return out, amaxes, as_kept_on(device_for(out.device), natural, mask) if natural.numel() else natural


def _allocate_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    dq, dk, dv, _ = backward.allocate(*arguments[:9], *arguments[15:18], False)
    _check_scales(_BACKWARD_SCALES, arguments[9:15], arguments[0])
    return dq, dk, dv, dq.new_empty(1, dtype=torch.float32)


def _run_gradients(device: Device, outputs: tuple[Tensor, ...], *arguments: Any) -> Launch | None:
    scaling = Scaling(NAMES[outputs[0].dtype], (*arguments[9:15], outputs[3].zero_()), arguments[18:])
    return backward.run(device, outputs, *arguments[:9], *arguments[15:18], False, scaling=scaling)


_FORWARD = f"{SCHEMA}, {_schema_of(_FORWARD_SCALES)}, ScalarType dtype"

output_op = define(
    f"attention_fp8({_FORWARD}) -> Tensor", _allocate, _run, reference.output, FP8_ATTENTION, growing=GROWING
)
measured_op = define(
    f"attention_fp8_measured({_FORWARD}, bool keeps_statistics) -> (Tensor, Tensor, Tensor)",
    _allocate_measured,
    _run_measured,
    reference.measured,
    FP8_ATTENTION,
    stock=_measured_in_torch,
    growing=GROWING,
)
"""The output, `[amax_s, amax_o]`, and the statistics if they are kept."""
gradients_op = define(
    f"attention_fp8_backward({SCHEMA}, Tensor output, Tensor statistics, Tensor grad, {_schema_of(_BACKWARD_SCALES)})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
    _run_gradients,
    reference.backward,
    FP8_ATTENTION,
)
"""The gradients of the dequantised q, k and v, and amax_ds. Its FP8 tensors come widened, but not scaled."""
