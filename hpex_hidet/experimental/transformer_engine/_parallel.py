"""Tensor parallelism's collectives. Each one's gradient is another of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]


def _collective(name: str, older_name: str) -> Callable[..., object]:
    return getattr(dist, name if hasattr(dist, name) else older_name)


def _keep(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor


def _sum(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    _collective("all_gather_single", "all_gather_into_tensor")(whole, tensor.contiguous(), group=group)
    return whole


def _sum_and_scatter(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    part = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    _collective("reduce_scatter_single", "reduce_scatter_tensor")(part, tensor.contiguous(), group=group)
    return part


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: dist.ProcessGroup, forward: Collective, backward: Collective
    ) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(tensor, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.collective(grad, ctx.group), None, None, None


class Ranks(NamedTuple):
    """Those that share a layer. With `splits_sequence`, each has a part of the first axis outside the layer."""

    group: dist.ProcessGroup
    splits_sequence: bool

    def into_columns(self, input: Tensor) -> Tensor:
        pair = (_gather, _sum_and_scatter) if self.splits_sequence else (_keep, _sum)
        return _Exchange.apply(input, self.group, *pair)

    def out_of_rows(self, output: Tensor) -> Tensor:
        pair = (_sum_and_scatter, _gather) if self.splits_sequence else (_sum, _keep)
        return _Exchange.apply(output, self.group, *pair)

    def shared(self, bias: Tensor) -> Tensor:
        """A row layer's, whose gradient covers only this rank's tokens. Megatron sums those that it has marked."""
        if not self.splits_sequence or getattr(bias, "sequence_parallel", False):
            return bias
        return _Exchange.apply(bias, self.group, _keep, _sum)
