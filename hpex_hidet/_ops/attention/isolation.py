"""Keeps a NaN or an infinity from the rows whose spans leave it out, which a weight of 0 would not.

Attention runs with zeros in place of such tokens, and whatever truly depends on one is then made NaN. The fallback
always goes this way, and the CPU only once it has found a NaN in its results. CUDA programs have a stage of their own.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hpex_hidet._ops.attention import spans as span_rules
from hpex_hidet._ops.attention.operands import UNSCALED, AnyBackward, AnyForward, Operands, Scaling
from hpex_hidet._runtime.device import Device


def is_left_to_host(device: Device, call: Operands, scaling: Scaling) -> bool:
    """FP8 attention has cleared its padding beforehand."""
    return device.target.is_cpu and call.spans is not None and scaling is UNSCALED


def has_nan(*results: Tensor) -> bool:
    return any(math.isnan(result.sum()) for result in results)


def _is_wild(*tensors: Tensor) -> Tensor:
    """For each token, whether any of them has a channel that is not finite."""
    return ~torch.stack([tensor.isfinite().all(-1) for tensor in tensors]).all(0)


def _filled(tensor: Tensor, tokens: Tensor, value: float) -> Tensor:
    return tensor.masked_fill(tokens[..., None], value)


class _Sight:
    """Who sees whom. Its flags are `[batch, heads, queries]` for rows, and `[batch, kv_heads, keys]` for keys."""

    def __init__(self, call: Operands, *by_query: Tensor) -> None:
        assert call.spans is not None
        self._sizes = call.sizes
        self._first, end = call.spans.expand(*call.query.shape[:3], 2).long().clamp(0, self._sizes.keys).unbind(-1)
        self._end = torch.maximum(self._first, end)
        sees_any, wild_keys = self._first < self._end, _is_wild(call.key, call.value)
        self.spoiled_rows = sees_any & _is_wild(*by_query) | self._rows_that_see(wild_keys)
        self.idle_rows = self.spoiled_rows | ~sees_any
        idle_keys = ~self.keys_seen_by(~self.idle_rows)
        self.operands = {
            "query": _filled(call.query, self.idle_rows, 0),
            "key": _filled(call.key, idle_keys, 0),
            "value": _filled(call.value, idle_keys, 0),
        }

    def _rows_that_see(self, keys: Tensor) -> Tensor:
        before = torch.nn.functional.pad(keys.cumsum(-1), (1, 0)).repeat_interleave(self._sizes.group, 1)
        return before.gather(-1, self._end) > before.gather(-1, self._first)

    def keys_seen_by(self, rows: Tensor) -> Tensor:
        ones, steps = rows.long(), self._first.new_zeros((*rows.shape[:2], self._sizes.keys + 1))
        watchers = steps.scatter_add_(-1, self._first, ones).scatter_add_(-1, self._end, -ones).cumsum(-1)
        return watchers[..., :-1].unflatten(1, (self._sizes.kv_heads, self._sizes.group)).any(2)


def _hides_nothing(call: Operands) -> bool:
    return call.spans is None or not math.prod(call.scores_shape)


def forward(attend: Callable[[AnyForward], Tensor], call: AnyForward) -> Tensor:
    if _hides_nothing(call):
        return attend(call)
    sight = _Sight(call, call.query)
    return _filled(attend(call.replace(**sight.operands)), sight.spoiled_rows, math.nan)


def backward(differentiate: Callable[[AnyBackward], Sequence[Tensor]], call: AnyBackward) -> Sequence[Tensor]:
    if _hides_nothing(call):
        return differentiate(call)
    sight = _Sight(call, call.query, call.output, call.grad)
    idle = {name: _filled(getattr(call, name), sight.idle_rows, 0) for name in ("output", "statistics", "grad")}
    dq, dk, dv, dscores, *dsinks = differentiate(call.replace(**sight.operands, **idle))
    rows, keys = sight.spoiled_rows, sight.keys_seen_by(sight.spoiled_rows)
    if call.keeps_scores and call.spans is not None:
        dscores = dscores.masked_fill(rows[..., None] & span_rules.as_mask(call.spans, call.sizes.keys), math.nan)
    if call.sinks is not None:
        dsinks = [dsinks[0].masked_fill(rows.any(2).any(0), math.nan)]
    return _filled(dq, rows, math.nan), _filled(dk, keys, math.nan), _filled(dv, keys, math.nan), dscores, *dsinks
