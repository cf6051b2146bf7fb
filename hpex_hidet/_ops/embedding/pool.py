"""Launches the pooling kernel, in either direction."""

from typing import Any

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
    bags: dict[str, Any],
    widest: int,
) -> None:
    segments, positions = bags["segments"], bags["positions"]
    pooling = plan(POOL, problem, device, (segments, positions, widest))
    tile_sums = owners = None
    if tiles := positions // pooling.schedule.tile:
        tiles += tiles // TILES_IN_LARGE_TILE
        tile_sums = target.new_empty(tiles * widest, dtype=torch.float32)
        if not device.target.is_cpu:
            owners = target.new_empty(tiles, dtype=torch.int32)
    scratch = dict(tile_sums=tile_sums, owners=owners, fault=fault)
    pooling.launch(sources=source, targets=target, widest=widest, size=target.numel(), **scratch, **bags)
