"""Repeats a launch on more keys, or fewer. A model's cache gives each step a new length, and with it new strides."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops._core.checks import MAX_EXTENT
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops._core.shortcuts import Extent
from hpex_hidet._ops.attention.operands import Operands, strides
from hpex_hidet._runtime.device import Device

GROWING = {"key": -2, "value": -2, "attn_mask": -1}


def _stride_picker(tensor: Tensor | None) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    """From a zero and then the strides of such a tensor, to what `strides` gives for it."""
    shape = () if tensor is None else tensor.shape
    return itemgetter(*[0, 0, 0, *[1 + axis if size > 1 else 0 for axis, size in enumerate(shape[:-1])]][-3:])


def regrower(
    device: Device, call: Operands, scalars: Named, split: Callable[[int], tuple[int, int] | None]
) -> Callable[..., Extent | None]:
    """A `Repeat.regrow`. For a number of keys, `split` gives the splits and the scratch. It may hold no tensor."""
    sizes, (pick_k, pick_v, pick_mask) = call.sizes, map(_stride_picker, (call.key, call.value, call.attn_mask))
    bucket = next_power_of_two(sizes.keys)  # another may have a tuned schedule of its own
    lengths = range(bucket // 2 + 1, min(bucket, MAX_EXTENT // (sizes.batch * sizes.kv_heads)) + 1)
    chunk = 1 if device.target.is_cpu else 16 // call.key.itemsize
    has_aligned_strides = math.gcd(*strides(call.key), *strides(call.value)) % chunk == 0

    def regrow(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Extent | None:
        keys = k.shape[2]
        if keys not in lengths or v.shape[2] != keys or not (mask is None or mask.shape[-1:] == (keys,)):
            return None
        k_strides, v_strides = pick_k((0, *k.stride())), pick_v((0, *v.stride()))
        if (math.gcd(*k_strides, *v_strides) % chunk == 0) != has_aligned_strides or not (parts := split(keys)):
            return None
        grown = {**scalars, "keys": keys, "k_strides": k_strides, "v_strides": v_strides, "splits": parts[0]}
        if mask is not None:
            grown["mask_strides"] = pick_mask((0, *mask.stride()))
        return grown, parts[1]

    return regrow
