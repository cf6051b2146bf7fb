"""Casts to and from the 8-bit floats. They have no gradients: a caller's own Function says what flows through them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks, seeds
from hpex_hidet._ops._core.scales import Scale, constant, tensor_and_factor
from hpex_hidet._ops.fp8_cast.fitted import fitted_cast_op
from hpex_hidet._ops.fp8_cast.ops import cast_back_op, cast_op

__all__ = ["Casts", "Copy", "Fitted", "Scale", "cast", "cast_back", "fitted_cast"]

_NO_COPY = None, 1.0, False, False, False


class Copy(NamedTuple):
    dtype: torch.dtype
    scale: Scale = None
    stochastic: bool = False
    plain: bool = True
    transposed: bool = False
    """Of the input as a matrix, with its last axis as the width."""


class Casts(NamedTuple):
    """None where it was not asked for."""

    first: Any
    first_transposed: Any
    second: Any
    second_transposed: Any
    amax: Any


class Fitted(NamedTuple):
    copy: Tensor
    inverse: Tensor
    """Of the scale that it was cast with."""


def _arguments(copy: Copy | None) -> tuple[Tensor | None, tuple[Any, ...]]:
    if copy is None:
        return None, _NO_COPY
    scale, factor = tensor_and_factor("scale", copy.scale)
    return scale, (copy.dtype, factor, copy.stochastic, copy.plain, copy.transposed)


def cast(input: Tensor, first: Copy | None, second: Copy | None = None, amax: bool = False) -> Casts:
    """In one pass over the input. `amax` is its largest magnitude before scaling."""
    checks.is_tensor("input", input)
    (scale, options), (second_scale, second_options) = _arguments(first), _arguments(second)
    seed = seeds.draw(input.device) if options[2] or second_options[2] else None
    made = iter(cast_op(constant(input), scale, second_scale, seed, amax, *options, *second_options))
    results: list[Tensor | None] = []
    for *_, plain, transposed in options, second_options:
        results.append(next(made) if plain else None)
        results.append(next(made)[:, : math.prod(input.shape[:-1])] if transposed else None)
    return Casts(results[0], results[1], results[2], results[3], next(made) if amax else None)


def fitted_cast(
    input: Tensor,
    dtype: torch.dtype,
    scale: Tensor,
    margin: int,
    e5m2_scale: Tensor | None = None,
    stochastic: bool = False,
) -> tuple[list[Fitted], Tensor]:
    """A copy for each scale, and the largest finite magnitude. Infinities become NaN.

    A scale that would saturate the input, or waste the format's range, gives way to one that fits. That costs a
    second pass, which the device decides on.
    """
    seed = seeds.draw(input.device) if stochastic else None
    *copies, inverses, amax = fitted_cast_op(
        constant(input), scale, e5m2_scale, seed, dtype is torch.float8_e5m2, margin
    )
    return list(map(Fitted, copies, inverses.unbind())), amax


def cast_back(input: Tensor, scale: Scale, out_dtype: torch.dtype) -> Tensor:
    checks.is_tensor("input", input)
    return cast_back_op(constant(input), *tensor_and_factor("scale", scale), out_dtype)
