"""Repeats a launch on more keys, or fewer. A model's cache gives each step a new length, and with it new strides."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops.attention.operands import Operands, strides
from hpex_hidet._ops.checks import MAX_EXTENT
from hpex_hidet._ops.shortcuts import Extent
from hpex_hidet._runtime.device import Device

GROWING = {"key": -2, "value": -2, "attn_mask": -1}


def _stride_picker(*tensors: Tensor | None) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    """From a zero and then all the strides of such tensors, to what `strides` gives for them."""
    positions, start = [], 1
    for tensor in tensors:
        shape = () if tensor is None else tensor.shape
        positions += [0, 0, 0, *[start + axis if size > 1 else 0 for axis, size in enumerate(shape[:-1])]][-3:]
        start += len(shape)
    return itemgetter(*positions)


def regrower(
    device: Device, operands: Operands, ending: Callable[[int], Extent | None]
) -> Callable[..., Extent | None]:
    """A `Launch.regrow`. For a number of keys, `ending` gives the scalars that follow the mask's strides, and the
    scratch. It may hold no tensor."""
    (q, k, v, mask), sizes = operands[:4], operands.sizes
    outer_sizes, q_strides, pick_strides = sizes[:4], strides(q), _stride_picker(k, v, mask)
    bucket = next_power_of_two(sizes.keys)  # another may have a tuned schedule of its own
    lengths = range(bucket // 2 + 1, min(bucket, MAX_EXTENT // (sizes.batch * sizes.kv_heads)) + 1)
    chunk = 1 if device.target.is_cpu else 16 // k.itemsize
    has_aligned_strides = math.gcd(*strides(k, v)) % chunk == 0

    def regrow(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Extent | None:
        keys = k.shape[2]
        if keys not in lengths or v.shape[2] != keys:
            return None
        if mask is None:
            steps = pick_strides((0, *k.stride(), *v.stride()))
        elif mask.dim() and mask.shape[-1] == keys:
            steps = pick_strides((0, *k.stride(), *v.stride(), *mask.stride()))
        else:
            return None
        if (math.gcd(*steps[:6]) % chunk == 0) != has_aligned_strides or not (end := ending(keys)):
            return None
        return (*outer_sizes, keys, *q_strides, *steps, *end[0]), end[1]

    return regrow
