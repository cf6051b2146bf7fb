"""Launches the pooling kernel, in either direction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from _hpex_kernels.embedding.schedule import POOL, TILES_IN_LARGE_TILE, PoolProblem
from hpex_hidet._runtime.device import Device, Fault
from hpex_hidet._runtime.plans import plan


def pool(
    device: Device,
    problem: PoolProblem,
    source: Tensor,
    target: Tensor,
    fault: Fault | None,
    tensors: Sequence[Tensor | None],
    scalars: Sequence[int],
    widest: int,
) -> None:
    """`tensors` and `scalars` are the kernel's `Bags`."""
    segments, positions = scalars[3:5]
    pooling = plan(POOL, problem, device, (segments, positions, widest))
    tile_sums = owners = None
    if tiles := positions // pooling.schedule.tile:
        tiles += tiles // TILES_IN_LARGE_TILE
        tile_sums = target.new_empty(tiles * widest, dtype=torch.float32)
        if not device.target.is_cpu:
            owners = target.new_empty(tiles, dtype=torch.int32)
    pooling.launch((source, target, tile_sums, owners, fault, *tensors), (*scalars, widest, target.numel()))
