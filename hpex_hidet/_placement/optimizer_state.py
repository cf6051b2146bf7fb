"""An optimizer's state follows its parameters, but for the scalars that it reads on the host."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpex_hidet._placement import nests
from hpex_hidet._placement.moves import Moves
from hpex_hidet._runtime import sides
from hpex_hidet.optimizers._base import FusedOptimizer
from hpex_hidet.optimizers._step import Group
from hpex_hidet.optimizers.distributed import FusedAdamW as DistributedAdamW

AnyOptimizer = Optimizer | DistributedAdamW

_COUNTERS = ("step", "mu_product")
_GROUP_TENSORS_ON_DEVICE = ("step_t", "lr_t")


def _follow(moves: Moves, mapping: MutableMapping[str, Any], key: str, device: torch.device, host_stays: bool) -> None:
    def follow(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or isinstance(leaf, torch.nn.Parameter) or (host_stays and leaf.is_cpu):
            return leaf
        return moves.tensor(leaf, device)

    moves.assign(mapping, key, nests.map_leaves(follow, mapping[key]))


def _counts_on_device(optimizer: AnyOptimizer, group: Group) -> bool:
    return bool(
        isinstance(optimizer, FusedOptimizer | torch.optim.ASGD) or group.get("capturable") or group.get("fused")
    )


def move(optimizer: AnyOptimizer, moves: Moves) -> None:
    if isinstance(optimizer, FusedOptimizer):
        optimizer._read_counters()
        for index, counter in list(optimizer._counters.items()):
            if not all(sides.is_same(param.device, counter.tensor.device) for param in counter.params):
                del optimizer._counters[index]  # the next step makes a new one
    for group in [optimizer.param_group] if isinstance(optimizer, DistributedAdamW) else optimizer.param_groups:
        counts_on_host = not _counts_on_device(optimizer, group)
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for key in list(state):
                _follow(moves, state, key, param.device, host_stays=counts_on_host and key in _COUNTERS)
        if group["params"]:
            for key in group.keys() - {"params"}:
                is_on_device = key in _GROUP_TENSORS_ON_DEVICE or (key == "lr" and group.get("capturable"))
                _follow(moves, group, key, group["params"][0].device, host_stays=not is_on_device)
