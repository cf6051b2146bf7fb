"""Amaxes are compared by their bits, which order as their values do and put NaN above infinity."""

from hidet.lang import cast, f32, i32, i64, u32

from _hpex_kernels.delayed_scaling.schedule import (
    AS_GIVEN,
    AT_ONCE,
    AT_THE_INTERVAL,
    DUE,
    LARGEST_EXPONENT,
    NOT_DUE,
    STEPS,
)
from _hpex_kernels.lib.lanewise import from_bits, to_bits
from _hpex_kernels.lib.script import larger, script, smaller

_FRACTION_BITS, _BIAS = 23, 127
_INFINITY, _SMALLEST_NORMAL = u32(0x7F800000), u32(0x00800000)
_LIFT = 32  # the binary places that make any subnormal normal
_LIFT_FACTOR = 2.0**_LIFT
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-LARGEST_EXPONENT, 2.0**LARGEST_EXPONENT


@script
def is_due(progress: ~i64, interval: i64) -> bool:
    return progress[DUE] == AT_ONCE or (progress[DUE] == AT_THE_INTERVAL and progress[STEPS] % interval == 0)


@script
def count_step(progress: ~i64, has_updated: bool):
    progress[STEPS] += 1
    if has_updated:
        progress[DUE] = NOT_DUE


@script
def within(place: i32, length: i64) -> i64:
    """Users can write to `newest`, so it may hold anything."""
    return cast(cast(place, u32), i64) % length


@script
def _floor_log2_ratio(limit: u32, amax: u32) -> i32:
    """Exact, from the bits of two normal numbers: the fractions borrow from the exponents just when they should."""
    return (cast(limit, i32) - cast(amax, i32)) >> _FRACTION_BITS


@script
def next_scale(old: f32, bits: u32, source: i64, limit: f32, margin: i64) -> f32:
    """The largest power of two that keeps the amax within `limit`, less the margin."""
    if source == AS_GIVEN:
        if from_bits(bits) >= _SMALLEST_SCALE and from_bits(bits) <= _LARGEST_SCALE:
            return from_bits(bits)
        return old
    if bits == u32(0) or bits >= _INFINITY:
        return old
    exponent = _floor_log2_ratio(to_bits(limit), bits)
    if bits < _SMALLEST_NORMAL:
        exponent = _floor_log2_ratio(to_bits(limit), to_bits(from_bits(bits) * _LIFT_FACTOR)) + _LIFT
    exponent = larger(smaller(exponent - cast(margin, i32), i32(LARGEST_EXPONENT)), i32(-LARGEST_EXPONENT))
    return from_bits(cast(exponent + _BIAS, u32) << _FRACTION_BITS)


@script
def store_scale(scales: ~f32, used: ~f32, slots: i64, scale: f32):
    """Given the slot's own place in both."""
    scales[0] = scale
    scales[slots] = 1.0 / scale
    used[0] = scale
    used[slots] = 1.0 / scale


@script
def append(ring: ~f32, newest: ~i32, length: i64, amax: f32):
    place = (within(newest[0], length) + 1) % length
    ring[place] = amax
    newest[0] = cast(place, i32)
