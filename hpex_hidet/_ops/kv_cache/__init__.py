"""Beam search's moves within a KV cache. They work in any layout, and take no memory beyond their result."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.kernel import Kernel, ceil_div
from _hpex_kernels.kv_cache.schedule import BEAMS, INTERLEAVE, REORDER, CudaSchedule, Problem
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments, Written
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops.kv_cache import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_POSITIONS = 1
"""Their axis among a beam's own three."""


class Reorder(Arguments):
    cache: Tensor
    start: Tensor
    end: Tensor
    beam_idx: Tensor


class ReorderInPlace(Reorder):
    cache: Written


class Interleave(Arguments):
    cache: Written


class _Walk(NamedTuple):
    """The kernels' view of a beam: three axes, in the order of the result's memory and merged where they can be."""

    unit: int
    dense: bool
    sizes: tuple[int, ...]
    steps: Sequence[tuple[int, ...]]
    """The `Steps` of the result, and then those of the source."""
    timeline: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _walk(shape: Sequence[int], layouts: tuple[Sequence[int], ...], item: int, widest: int, by_position: bool) -> _Walk:
    """`layouts` are the strides of `[batch, beam, ...]`, and `widest` is the largest unit that the addresses allow."""
    layouts = tuple([step * item if size > 1 else 0 for size, step in zip(shape, one, strict=True)] for one in layouts)
    axes: list[list[int]] = []
    timeline_axis, reach = None, 1
    for axis in sorted(range(3), key=lambda axis: layouts[0][2 + axis] or math.inf):
        size, steps = shape[2 + axis], [one[2 + axis] for one in layouts]
        # Only part of the positions may move, so nothing that lies outside them can join their axis.
        if axes and timeline_axis != len(axes) - 1 and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            inside, axes[-1][0] = axes[-1][0], axes[-1][0] * size
        else:
            inside = 1
            axes.append([size, *steps])
        if by_position and axis == _POSITIONS:
            timeline_axis, reach = len(axes) - 1, inside
    axes += [[1] + [0] * len(layouts) for _ in range(3 - len(axes))]

    unit, dense = item, all(step == item for step in axes[0][1:])
    if dense:
        run = (reach if timeline_axis == 0 else axes[0][0]) * item
        outer_steps = [step for axis in axes[1:] for step in axis[1:]] + [step for one in layouts for step in one[:2]]
        unit = math.gcd(widest, run, *outer_steps)
        axes[0] = [axes[0][0] * item // unit] + [unit] * len(layouts)
        reach = run // unit if timeline_axis == 0 else reach
    sizes, *strides = zip(*axes, strict=True)
    by_tensor = [(*own, one[1], one[0]) for own, one in zip(strides, layouts, strict=True)]
    return _Walk(unit, dense, sizes, by_tensor, (timeline_axis or 0, reach, shape[2 + _POSITIONS]))


def _widest_unit(device: Device, *tensors: Tensor) -> int:
    """CPU programs count bytes, and take any address."""
    return 1 if device.target.is_cpu else math.gcd(16, *map(Tensor.data_ptr, tensors))


def _plan(
    kernel: Kernel[Problem, Any], problem: Problem, device: Device, cache: Tensor, walk: _Walk, entries: int
) -> tuple[Plan[Any], int]:
    """With its workers: threads in all on the CPU, and on CUDA blocks for each of `entries`."""
    if max(len(cache), walk.sizes[1] * walk.sizes[2]) > checks.MAX_EXTENT:
        raise ValueError(f"self may have at most 2**30 entries of at most 2**30 rows, got {list(cache.shape)}")
    chosen = plan(kernel, problem, device, (len(cache), math.prod(walk.sizes)))
    if not isinstance(schedule := chosen.schedule, CudaSchedule):
        return chosen, layout.cpu_workers(device, cache)
    enough = ceil_div(math.prod(walk.sizes), schedule.threads)
    return chosen, min(enough, ceil_div(schedule.blocks * device.processors(), entries))


def _check_cache(cache: Tensor, axes: Sequence[str], in_place: bool) -> None:
    if cache.is_complex() or cache.is_quantized:
        raise TypeError(f"self must have a real, integer or boolean dtype, got {cache.dtype}")
    if cache.dim() != len(axes):
        raise ValueError(f"self must have shape [{', '.join(axes)}], got {list(cache.shape)}")
    if in_place:
        checks.has_own_elements("self", cache)


def _check_reorder(call: Reorder) -> None:
    cache, start, end, beam_idx = call
    _check_cache(cache, ("batch", str(BEAMS), "heads", "positions", "channels"), isinstance(call, ReorderInPlace))
    if cache.shape[1] != BEAMS:
        raise ValueError(f"self must have {BEAMS} beams on its second axis, got {list(cache.shape)}")
    for name, tensor in (("start", start), ("end", end), ("beam_idx", beam_idx)):
        checks.has_dtype(name, tensor, (torch.uint8,) if name == "beam_idx" else (torch.int32, torch.int64))
        checks.has_shape(name, tensor, cache.shape[:1])
        checks.is_beside(name, tensor, cache)


def _allocate_reorder(call: Reorder) -> Tensor:
    _check_reorder(call)
    return torch.empty_like(call.cache)


def _check_bounds(name: str, bounds: Tensor, positions: int) -> None:
    values = bounds.tolist()
    for value in (min(values), max(values)):
        if not 0 <= value <= positions:
            raise IndexError(f"{name} must be from 0 to {positions}, the number of positions, got {value}")


def _reorder(device: Device, copy: Tensor | None, call: Reorder) -> None:
    cache, start, end, beam_idx = call
    if not cache.numel():
        return
    if device.target.is_cpu:  # on a GPU this would wait for the device, so the kernels clamp
        _check_bounds("start", start, cache.shape[3])
        _check_bounds("end", end, cache.shape[3])
    if start.dtype is not end.dtype:
        start, end = start.long(), end.long()
    result, source = (cache, None) if copy is None else (copy, cache)
    widest = _widest_unit(device, result, cache)
    walk = _walk(cache.shape, (result.stride(), cache.stride()), cache.itemsize, widest, True)
    problem = Problem(walk.unit, walk.dense, copy is None, start.dtype is torch.int64)
    chosen, workers = _plan(REORDER, problem, device, cache, walk, len(cache))
    to, out_of = walk.steps
    chosen.launch(
        **dict(result=result, cache=source, starts=start.contiguous(), ends=end.contiguous()),
        beam_idx=beam_idx.contiguous(),
        **dict(batch=len(cache), sizes=walk.sizes, to=to, out_of=out_of, timeline=walk.timeline, workers=workers),
    )
    if copy is None:
        torch.autograd.graph.increment_version(cache)


def _check_interleave(call: Interleave) -> None:
    _check_cache(cache := call.cache, ("batch", "heads", "positions", "channels"), in_place=True)
    if cache.shape[0] % BEAMS:
        raise ValueError(f"self must have a batch that is a multiple of {BEAMS}, got {list(cache.shape)}")


def _interleave(device: Device, nothing: None, call: Interleave) -> None:
    if not (cache := call.cache).numel():
        return
    walk = _walk((1, *cache.shape), ((0, *cache.stride()),), cache.itemsize, _widest_unit(device, cache), False)
    chosen, workers = _plan(INTERLEAVE, Problem(walk.unit, walk.dense), device, cache, walk, 1)
    chosen.launch(cache=cache, batch=len(cache) // BEAMS, sizes=walk.sizes, steps=walk.steps[0], workers=workers)
    torch.autograd.graph.increment_version(cache)


def _small_call(call: Named, make: Maker) -> Named:
    *leading, heads, positions, channels = call["cache"].shape
    batch, positions = 3 if len(leading) == 2 else 3 * BEAMS, make.capped(positions, 24)
    shape = batch, *leading[1:], make.capped(heads, 2), positions, make.capped(channels, 64)
    small = {"cache": make.tensor(call["cache"], shape, make.integers(0, 100))}
    ranges = {"start": (0, positions // 2 + 1), "end": (positions // 2, positions + 1), "beam_idx": (0, 256)}
    return small | {
        name: make.tensor(call[name], [batch], make.integers(*ranges[name])) for name in ranges if name in call
    }


_FAMILY = Family("kv_cache", _small_call)

reorder_op = Op("kv_reorder", Reorder, _allocate_reorder, _reorder, reference.reorder, _FAMILY)
reorder_in_place_op = Op("kv_reorder_in_place", ReorderInPlace, _check_reorder, _reorder, reference.reorder_, _FAMILY)
interleave_op = Op("kv_interleave", Interleave, _check_interleave, _interleave, reference.interleave_, _FAMILY)
reorder_op.refuse_gradient("kv_reorder has no gradient: call it under torch.no_grad()")
