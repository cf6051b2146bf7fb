"""The forward ops: the output alone, the output with what backward needs, the probabilities, and dropout's mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from _hpex_kernels.attention.schedule import DECODE, DROPOUT_MASK, FORWARD, is_worth_splitting
from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops import checks, softmax
from hpex_hidet._ops.attention import stock
from hpex_hidet._ops.attention.growth import GROWING, regrower
from hpex_hidet._ops.attention.operands import SCHEMA, UNSCALED, Operands, Scaling, empty_like_heads, strides
from hpex_hidet._ops.attention.small_calls import ATTENTION
from hpex_hidet._ops.attention.statistics import natural_tops
from hpex_hidet._ops.op import Launch, define, register
from hpex_hidet._ops.shortcuts import Extent
from hpex_hidet._reference import attention as reference
from hpex_hidet._reference import dropout
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_DECODE_ROWS = 16  # with more rows to a head of keys, and more than one query, the forward kernel's tiles fill up
_ARGUMENTS = f"{SCHEMA}, bool causal, float scale, float dropout_p"


def _allocate(*arguments: Any) -> Tensor:
    operands = Operands(*arguments[:6])
    operands.check(causal=arguments[6])
    return empty_like_heads(operands.q, operands.v.shape[3])


def _launch(
    device: Device,
    operands: Operands,
    chosen: Plan[Any],
    tensors: Sequence[Tensor | None],
    scaling: Scaling,
    ending: Callable[[int], Extent | None],
    has_partials: bool,
) -> Launch:
    sizes = operands.sizes
    last_scalars, partial_floats = cast(Extent, ending(sizes.keys))
    partials = operands.q.new_empty(partial_floats, dtype=torch.float32) if has_partials else None
    tensors = *tensors, *[partials] * has_partials, *scaling.tensors
    scalars = *sizes, *strides(*operands[:4]), *last_scalars
    return Launch(chosen, tensors, scalars, partials, zeroed=scaling.amaxes, regrow=regrower(device, operands, ending))


def _forward(
    device: Device,
    operands: Operands,
    out: Tensor,
    options: tuple[Any, ...],
    keeps: Literal["statistics", "scores"] | None = None,
    kept: Tensor | None = None,
    scaling: Scaling = UNSCALED,
) -> Launch:
    (causal, scale, dropout_p), sizes, processors = options, operands.sizes, device.processors()
    whole = operands.problem(device, causal, out)._replace(keeps=keeps, scaled_to=scaling.dtype)
    problem = whole._replace(split=is_worth_splitting(whole, sizes, device.target, processors))
    chosen, rows = plan(FORWARD, problem, device, sizes), math.prod(sizes[:4])
    settings, numbers = operands.last_scalars(out, scale, dropout_p), scaling.numbers

    def ending(keys: int) -> Extent | None:
        grown = sizes if keys == sizes.keys else sizes._replace(keys=keys)
        if grown is not sizes and is_worth_splitting(whole, grown, device.target, processors) != problem.split:
            return None
        if not problem.split:
            return (*settings, *numbers), 0
        splits = chosen.schedule.forward_splits(problem, grown, processors)
        return (*settings, splits, *numbers), rows * splits * problem.partial_floats

    tensors = *operands[:4], out, *operands[4:], kept
    return _launch(device, operands, chosen, tensors, scaling, ending, has_partials=problem.split)


def _decode(device: Device, operands: Operands, out: Tensor, scale: float, scaling: Scaling) -> Launch:
    batch, kv_heads, group, queries, _ = sizes = operands.sizes
    problem, rows = operands.problem(device, False, out)._replace(scaled_to=scaling.dtype), group * queries
    if device.target.is_cpu:  # the number of queries varies from call to call, so it gets few programs
        problem = problem._replace(rows=min(rows if queries == 1 else next_power_of_two(rows), _DECODE_ROWS))
    chosen, heads, processors = plan(DECODE, problem, device, sizes), batch * kv_heads, device.processors()
    settings, numbers, split_floats = (*strides(out), scale), scaling.numbers, heads * rows * problem.partial_floats

    def ending(keys: int) -> Extent:
        splits = chosen.schedule.splits(heads, rows, keys, processors)
        return (*settings, splits, *numbers), splits * split_floats if splits > 1 else 0

    return _launch(device, operands, chosen, (*operands[:4], out), scaling, ending, has_partials=True)


def run(
    device: Device,
    out: Tensor,
    operands: Operands,
    options: tuple[Any, ...],
    scaling: Scaling = UNSCALED,
    statistics: Tensor | None = None,
) -> Launch | None:
    if not (out.numel() and operands.k.shape[2]):
        out.zero_()
        if statistics is not None:
            statistics.zero_()
        return None
    operands, (causal, scale, _) = operands.readable(), options
    if statistics is not None:
        return _forward(device, operands, out, options, "statistics", statistics, scaling)
    _, _, group, queries, _ = operands.sizes
    is_plain = not causal and operands.spans is None and operands.seed is None
    if is_plain and (queries == 1 or group * queries <= _DECODE_ROWS):
        return _decode(device, operands, out, scale, scaling)
    return _forward(device, operands, out, options, scaling=scaling)


def _run(device: Device, out: Tensor, *arguments: Any) -> Launch | None:
    return run(device, out, Operands(*arguments[:6]), arguments[6:])


def _allocate_with_statistics(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _allocate(q, *arguments), q.new_empty((*q.shape[:3], 2), dtype=torch.float32)


def _run_with_statistics(device: Device, outputs: tuple[Tensor, Tensor], *arguments: Any) -> Launch | None:
    return run(device, outputs[0], Operands(*arguments[:6]), arguments[6:], statistics=outputs[1])


def _allocate_probabilities(
    q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float
) -> Tensor:
    operands = Operands(q, k, k, mask, spans, None)
    operands.check(causal)
    return q.new_empty(operands.scores_shape)


def _run_probabilities(
    device: Device, out: Tensor, q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, *options: Any
) -> None:
    """The forward kernel, given the narrowest values that keep its alignment, leaves the scores for softmax."""
    if not out.numel():
        return
    values, unused = k.new_zeros(8).expand(*k.shape[:3], 8), q.new_empty((*q.shape[:3], 8))
    scores, operands = torch.full_like(out, -math.inf, dtype=torch.float32), Operands(q, k, values, mask, spans, None)
    _forward(device, operands.readable(), unused, (*options, 0.0), "scores", scores).start()
    if launch := softmax.run(device, out, scores, out.dtype, False):
        launch.start()
    out.masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)


def _allocate_dropout_mask(seed: Tensor, batch: int, heads: int, queries: int, keys: int, dropout_p: float) -> Tensor:
    checks.has_dtype("seed", seed, (torch.int64,))
    checks.has_shape("seed", seed, (1,))
    return seed.new_empty((batch, heads, queries, keys), dtype=torch.int8)


def _run_dropout_mask(device: Device, kept: Tensor, seed: Tensor, *arguments: Any) -> None:
    if kept.numel():
        checks.fits_kernels("the dropout mask", kept)
        batch, heads, queries, keys, dropout_p = arguments
        scalars = batch * heads * queries, heads, queries, keys, dropout.threshold(dropout_p)
        plan(DROPOUT_MASK, None, device).launch((seed, kept), scalars)


output_op = define(
    f"attention({_ARGUMENTS}) -> Tensor",
    _allocate,
    _run,
    reference.forward,
    ATTENTION,
    stock=stock.forward,
    growing=GROWING,
)
statistics_op = define(
    f"attention_with_statistics({_ARGUMENTS}) -> (Tensor, Tensor)",
    _allocate_with_statistics,
    _run_with_statistics,
    reference.forward_with_statistics,
    ATTENTION,
    stock=stock.forward_with_statistics,
    growing=GROWING,
)
natural_tops_op = register(  # an op, so that a traced graph does not fix the target
    "attention_natural_tops(Tensor statistics, ScalarType dtype, bool has_bias) -> Tensor",
    natural_tops,
    fake=lambda statistics, *_: statistics[..., :1] * 1.0,
)
probabilities_op = define(
    "attention_probabilities(Tensor query, Tensor key, Tensor? attn_mask, Tensor? spans, bool causal, float scale)"
    " -> Tensor",
    _allocate_probabilities,
    _run_probabilities,
    reference.probabilities,
    ATTENTION,
)
dropout_mask_op = define(
    "attention_dropout_mask(Tensor seed, SymInt batch, SymInt heads, SymInt queries, SymInt keys, float dropout_p)"
    " -> Tensor",
    _allocate_dropout_mask,
    _run_dropout_mask,
    dropout.mask,
    ATTENTION,
)
