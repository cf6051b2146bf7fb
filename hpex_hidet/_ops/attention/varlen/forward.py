"""The ops: the output alone, and the output with its statistics."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.attention.problem import MANY_ROWS, Problem, Sizes
from _hpex_kernels.attention.schedule import DECODE, FORWARD
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.attention import forward, spans
from hpex_hidet._ops.attention.forward import DECODE_ROWS, rows_of_a_task
from hpex_hidet._ops.attention.operands import UNSCALED, ExtendedForward, strides
from hpex_hidet._ops.attention.statistics import as_kept_on
from hpex_hidet._ops.attention.varlen import reference
from hpex_hidet._ops.attention.varlen.operands import Varlen
from hpex_hidet._ops.attention.varlen.small_calls import VARLEN
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import device_for, plan

_MOST_TASKS = 1 << 28
_UNUSED = dict(mask=None, spans=None, seed=None, mask_strides=(0, 0, 0), span_strides=(0, 0, 0), threshold=0, boost=1.0)


def as_one_row(tensor: Tensor) -> Tensor:
    """From `[tokens, heads, channels]` to what the other ops take."""
    return tensor.transpose(0, 1)[None]


def with_spans(call: Varlen) -> ExtendedForward:
    """The same attention, for a call with neither pages nor `seqused_k`."""
    assert call.cu_seq_k is not None
    q, k, v = map(as_one_row, (call.query, call.key, call.value))
    visible = spans.of_sequences(call.cu_seq_q, call.cu_seq_k, call.max_q, call.window, q, k)
    return ExtendedForward(q, k, v, None, visible, None, call.sinks, False, call.scale, 0.0, call.softcap)


def _allocate(call: Varlen) -> Tensor:
    call.check()
    return call.query.new_empty((*call.query.shape[:2], call.value.shape[-1]))


def _allocate_with_statistics(call: Varlen) -> tuple[Tensor, Tensor]:
    out = _allocate(call)
    return out, out.new_empty((1, out.shape[1], out.shape[0], 2), dtype=torch.float32)


def _parameters(call: Varlen, sizes: Sizes, out: Tensor) -> Named:
    matrices, table, (left, right) = (
        dict(q=call.query, k=call.key, v=call.value, out=out),
        call.block_table,
        call.window,
    )
    named = {**vars(call), **sizes._asdict(), **matrices, **_UNUSED, "keys": call.capacity}
    for name, matrix in matrices.items():
        page, token, head = strides(matrix)
        named[f"{name}_strides"] = page, head, token
    named |= dict(tokens=len(out), left=left, right=right, pages=call.key.shape[0], page_size=call.key.shape[1])
    return named | dict(table_stride=0 if table is None else table.stride(0), scale_pointers=(), scale_numbers=())


def _problem(device: Device, call: Varlen, out: Tensor, statistics: Tensor | None) -> Problem:
    aligned = layout.aligned(device, call.query, call.key, call.value, out)
    return Problem(checks.NAMES[out.dtype], call.query.shape[2], out.shape[2], None, False, aligned)._replace(
        keeps=None if statistics is None else "statistics",
        capped=call.softcap is not None,
        sinks=call.sinks is not None,
        packed="tokens" if call.block_table is None else "pages",
    )


def _launch(device: Device, call: Varlen, sizes: Sizes, out: Tensor, statistics: Tensor | None) -> Repeat:
    """With one split, neither the program nor its schedule may depend on the rest of the batch."""
    problem, (batch, kv_heads, group, queries, keys) = _problem(device, call, out, statistics), sizes
    named, tuned_for = _parameters(call, sizes, out) | {"kept": statistics}, () if call.splits == 1 else sizes
    has_many_rows = call.splits == 1 or (queries > 1 and group * queries > DECODE_ROWS)
    if batch * kv_heads * (group * queries // DECODE_ROWS + 1) * max(call.splits, 1) > _MOST_TASKS:
        raise ValueError(f"max_q is too large for {batch} sequences, got {queries}; split the batch")
    may_train = statistics is not None and call.seqused_k is None  # the CPU's backward pass needs FORWARD's very scores
    if not device.target.is_cpu:
        problem = problem._replace(rows=MANY_ROWS if has_many_rows else 0)
    elif may_train or (has_many_rows and call.splits <= 1):
        return Repeat(plan(FORWARD, problem, device, tuned_for).launch(**named), zeroed=out)
    else:
        problem = problem._replace(rows=rows_of_a_task(group, queries))
    chosen = plan(DECODE, problem, device, tuned_for)
    splits = call.splits or chosen.schedule.splits(batch * kv_heads, group * queries, keys, device.processors())
    parts = batch * kv_heads * group * queries * splits if splits > 1 else 0
    partials = out.new_empty(parts * problem.partial_floats, dtype=torch.float32)
    return Repeat(chosen.launch(**named | dict(partials=partials, splits=splits)), partials, zeroed=out)


def _recheck(*arguments: Any) -> None:
    Varlen(*arguments).check_values()


def _run(device: Device, out: Tensor, call: Varlen, statistics: Tensor | None = None) -> Repeat | None:
    call, (tokens, heads, _), kv_heads = call.readable(), out.shape, call.key.shape[-2]
    if device.target.is_cpu:
        call.check_values()
    sizes = Sizes(call.sequences, kv_heads, heads // kv_heads, min(call.max_q, tokens), min(call.max_k, call.capacity))
    is_plain = call.seqused_k is None and not call.splits
    if not device.target.is_cpu and is_plain and sizes.queries > DECODE_ROWS:  # whose kernels include Hopper's
        forward.run(device, as_one_row(out), with_spans(call), UNSCALED, statistics)
        return None
    out.zero_()  # for the tokens of no sequence
    if statistics is not None:
        statistics.zero_()
    if not (sizes.batch and sizes.group and sizes.queries and call.capacity):
        return None
    again = _launch(device, call, sizes, out, statistics)
    return again._replace(recheck=_recheck if device.target.is_cpu else None) if statistics is None else None


def _run_with_statistics(device: Device, outputs: tuple[Tensor, Tensor], call: Varlen) -> None:
    _run(device, outputs[0], call, outputs[1])


def _in_torch(call: Varlen) -> Tensor:
    if call.query.is_cpu:
        call.check_values()
    return reference.forward(*call)


def _in_torch_with_statistics(call: Varlen) -> tuple[Tensor, Tensor]:
    if call.query.is_cpu:
        call.check_values()
    out, statistics = reference.forward_with_statistics(*call)
    return out, as_kept_on(device_for(out.device), statistics, None)


output_op = Op("varlen_attention", Varlen, _allocate, _run, reference.forward, VARLEN, _in_torch)
statistics_op = Op(
    "varlen_attention_with_statistics",
    Varlen,
    _allocate_with_statistics,
    _run_with_statistics,
    reference.forward_with_statistics,
    VARLEN,
    _in_torch_with_statistics,
)
