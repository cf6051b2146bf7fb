"""Jagged inputs."""

import math
from typing import Literal

import torch
from torch import Tensor

from hpex_hidet._cases.case import Inputs

Spread = Literal["even", "skewed"]
"""Even lengths are random, some of them 0. With skewed ones, one segment also has half of all the items."""


def lengths_for(make: Inputs, shape: tuple[int, ...], count: int, spread: Spread, dtype: torch.dtype) -> Tensor:
    """They sum to `count`."""
    segments, long = math.prod(shape), count // 2 if spread == "skewed" else 0
    cuts = make.integers(segments - 1, below=count - long + 1).sort().values
    lengths = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), count - long)]).diff()
    lengths[segments // 3] += long
    return lengths.view(shape).to(dtype)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(lengths.dtype)


def picks_from(make: Inputs, rows: int, picks: int | None, dtype: torch.dtype) -> Tensor:
    """A permutation, or else so many picks at random, with repeats."""
    return (make.normal(rows).argsort() if picks is None else make.integers(picks, below=rows)).to(dtype)
