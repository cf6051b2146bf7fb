"""The forward ops: the output alone, the output with what backward needs, the probabilities, and dropout's mask."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor

from _hpex_kernels.attention.schedule import DECODE, DROPOUT_MASK, FORWARD, is_worth_splitting
from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops import softmax
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments, Size
from hpex_hidet._ops._core.dispatch import register
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.attention import dropout, isolation, reference, stock
from hpex_hidet._ops.attention.growth import GROWING, regrower
from hpex_hidet._ops.attention.operands import (
    UNSCALED,
    AnyForward,
    ExtendedForward,
    Forward,
    Operands,
    Scaling,
    empty_like_heads,
    parameters,
    problem_of,
)
from hpex_hidet._ops.attention.small_calls import ATTENTION
from hpex_hidet._ops.attention.statistics import natural_tops
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

DECODE_ROWS = 16  # with more rows to a head of keys, and more than one query, the forward kernel's tiles fill up

Split = Callable[[int], tuple[int, int] | None]
"""From a number of keys to their splits and the floats of scratch, or None if they need another program."""


class Probabilities(Arguments):
    query: Tensor
    key: Tensor
    attn_mask: Tensor | None
    spans: Tensor | None
    causal: bool
    scale: float


class DropoutMask(Arguments):
    seed: Tensor
    batch: Size
    heads: Size
    queries: Size
    keys: Size
    dropout_p: float


def _allocate(call: AnyForward) -> Tensor:
    call.check(call.causal)
    return empty_like_heads(call.query, call.value.shape[3])


def _launch(
    chosen: Plan[Any], call: AnyForward, out: Tensor, kept: Tensor | None, scaling: Scaling, split: Split
) -> Repeat:
    tensors, scalars = parameters(call, scaling, out=out)
    splits, partial_floats = cast(tuple[int, int], split(scalars["keys"]))
    partials = out.new_empty(partial_floats, dtype=torch.float32)
    launch = chosen.launch(**tensors, **scalars, kept=kept, partials=partials, splits=splits)
    return Repeat(launch, partials, zeroed=scaling.amaxes, regrow=regrower(chosen.device, call, scalars, split))


def _forward(
    device: Device,
    call: AnyForward,
    out: Tensor,
    scaling: Scaling,
    keeps: Literal["statistics", "scores"] | None = None,
    kept: Tensor | None = None,
) -> Repeat:
    sizes, processors = call.sizes, device.processors()
    whole = problem_of(call, device, call.causal, out)._replace(keeps=keeps, scaled_to=scaling.dtype)
    problem = whole._replace(split=is_worth_splitting(whole, sizes, device.target, processors))
    chosen, rows = plan(FORWARD, problem, device, sizes), math.prod(call.query.shape[:3])

    def split(keys: int) -> tuple[int, int] | None:
        grown = sizes if keys == sizes.keys else sizes._replace(keys=keys)
        if grown is not sizes and is_worth_splitting(whole, grown, device.target, processors) != problem.split:
            return None
        if not problem.split:
            return 1, 0
        splits = chosen.schedule.forward_splits(problem, grown, processors)
        return splits, rows * splits * problem.partial_floats

    return _launch(chosen, call, out, kept, scaling, split)


def rows_of_a_task(group: int, queries: int) -> int:
    """For decoding on the CPU. The number of queries varies from call to call, so it gets few programs."""
    return min(group if queries == 1 else next_power_of_two(group * queries), DECODE_ROWS)


def _decode(device: Device, call: AnyForward, out: Tensor, scaling: Scaling) -> Repeat:
    batch, kv_heads, group, queries, _ = sizes = call.sizes
    problem, rows = problem_of(call, device, False, out)._replace(scaled_to=scaling.dtype), group * queries
    if device.target.is_cpu:
        problem = problem._replace(rows=rows_of_a_task(group, queries))
    chosen, heads, processors = plan(DECODE, problem, device, sizes), batch * kv_heads, device.processors()
    split_floats = heads * rows * problem.partial_floats

    def split(keys: int) -> tuple[int, int]:
        splits = chosen.schedule.splits(heads, rows, keys, processors)
        return splits, splits * split_floats if splits > 1 else 0

    return _launch(chosen, call, out, None, scaling, split)


def _mend(device: Device, kind: type[AnyForward], result: Tensor | tuple[Tensor, Tensor], *arguments: Any) -> None:
    """The statistics are right already, as no value goes into them."""
    out, statistics = (result, None) if isinstance(result, Tensor) else result

    def attend(call: AnyForward) -> Tensor:
        unused = None if statistics is None else torch.empty_like(statistics)  # so that the same program runs
        _forward(device, call.readable(), out, UNSCALED, None if unused is None else "statistics", unused)
        return out

    if isolation.has_nan(out):
        out.copy_(isolation.forward(attend, kind(*arguments)))


def run(
    device: Device, out: Tensor, call: AnyForward, scaling: Scaling = UNSCALED, statistics: Tensor | None = None
) -> Repeat | None:
    if not (out.numel() and call.key.shape[2]):
        out.zero_()
        if statistics is not None:
            statistics.zero_()
        return None
    call = call.readable()
    if isolation.is_left_to_host(device, call, scaling):
        again = _forward(device, call, out, scaling, None if statistics is None else "statistics", statistics)
        _mend(device, type(call), out if statistics is None else (out, statistics), *call)
        return again._replace(mend=partial(_mend, device, type(call)))
    if statistics is not None:
        return _forward(device, call, out, scaling, "statistics", statistics)
    _, _, group, queries, _ = call.sizes
    is_plain = not call.causal and call.spans is None and call.seed is None
    if is_plain and (queries == 1 or group * queries <= DECODE_ROWS):
        return _decode(device, call, out, scaling)
    return _forward(device, call, out, scaling)


def _allocate_with_statistics(call: AnyForward) -> tuple[Tensor, Tensor]:
    return _allocate(call), call.query.new_empty((*call.query.shape[:3], 2), dtype=torch.float32)


def _run_with_statistics(device: Device, outputs: tuple[Tensor, Tensor], call: AnyForward) -> Repeat | None:
    return run(device, outputs[0], call, statistics=outputs[1])


def _allocate_probabilities(call: Probabilities) -> Tensor:
    operands = Operands.taken_from(call, value=call.key, seed=None)
    operands.check(call.causal)
    return call.query.new_empty(operands.scores_shape)


def _run_probabilities(device: Device, out: Tensor, call: Probabilities) -> None:
    """The forward kernel, given the narrowest values that keep its alignment, leaves the scores for softmax."""
    if not out.numel():
        return
    values, unused = call.key.new_zeros(8).expand(*call.key.shape[:3], 8), out.new_empty((*out.shape[:3], 8))
    scores = torch.full_like(out, -math.inf, dtype=torch.float32)
    attention = Forward.taken_from(call, value=values, seed=None, dropout_p=0.0)
    _forward(device, attention.readable(), unused, UNSCALED, "scores", scores)
    softmax.run(device, out, softmax.Forward(scores, out.dtype, fast=False))
    out.masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)


def _allocate_dropout_mask(call: DropoutMask) -> Tensor:
    checks.has_dtype("seed", call.seed, (torch.int64,))
    checks.has_shape("seed", call.seed, (1,))
    return call.seed.new_empty((call.batch, call.heads, call.queries, call.keys), dtype=torch.int8)


def _run_dropout_mask(device: Device, kept: Tensor, call: DropoutMask) -> None:
    if kept.numel():
        checks.fits_kernels("the dropout mask", kept)
        rows, threshold = call.batch * call.heads * call.queries, dropout.threshold(call.dropout_p)
        plan(DROPOUT_MASK, None, device).launch(**vars(call), kept=kept, rows=rows, threshold=threshold)


output_op = Op("attention", Forward, _allocate, run, reference.forward, ATTENTION, stock.forward, growing=GROWING)
statistics_op = Op(
    "attention_with_statistics",
    Forward,
    _allocate_with_statistics,
    _run_with_statistics,
    reference.forward_with_statistics,
    ATTENTION,
    stock.forward_with_statistics,
    growing=GROWING,
)
extended_op = Op(
    "attention_extended", ExtendedForward, _allocate, run, reference.extended, ATTENTION, stock.forward, growing=GROWING
)
extended_statistics_op = Op(
    "attention_extended_with_statistics",
    ExtendedForward,
    _allocate_with_statistics,
    _run_with_statistics,
    reference.extended_with_statistics,
    ATTENTION,
    stock.forward_with_statistics,
    growing=GROWING,
)
natural_tops_op = register(  # an op, so that a traced graph does not fix the target
    "attention_natural_tops(Tensor statistics, ScalarType dtype, bool has_bias) -> Tensor",
    natural_tops,
    fake=lambda statistics, *_: statistics[..., :1] * 1.0,
)
probabilities_op = Op(
    "attention_probabilities",
    Probabilities,
    _allocate_probabilities,
    _run_probabilities,
    reference.probabilities,
    ATTENTION,
)
dropout_mask_op = Op(
    "attention_dropout_mask", DropoutMask, _allocate_dropout_mask, _run_dropout_mask, dropout.mask, ATTENTION
)
