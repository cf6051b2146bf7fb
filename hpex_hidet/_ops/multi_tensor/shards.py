"""DTensors, as FSDP2 makes them. A kernel works on this rank's shard, and what it measures is combined across ranks."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.multi_tensor.rules import RULES
from hpex_hidet._ops.multi_tensor.batch import Batch


def _dtensor_type() -> Any:
    """None until something has imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _is_sharded(tensor: Tensor) -> bool:
    return (dtensor := _dtensor_type()) is not None and isinstance(tensor, dtensor)


def _is_flattened(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_spread(param: Tensor) -> bool:
    """Whether it is a DTensor, or belongs to the older FSDP."""
    return _is_sharded(param) or _is_flattened(param)


def any_in(batches: Sequence[Batch]) -> bool:
    if (dtensor := _dtensor_type()) is None:
        return False
    kinds = {kind for batch in batches for column in batch.columns for kind in set(map(type, column))}
    return any(issubclass(kind, dtensor) for kind in kinds)


def distribution(tensor: Any) -> tuple[Any, ...] | None:
    return (tensor.placements, tensor.device_mesh, tensor.shape) if _is_sharded(tensor) else None


def check_alike(name: str, tensor: Tensor, first: Tensor) -> None:
    found, expected = distribution(tensor), distribution(first)
    if found != expected:
        expected_text, found_text = (str(how or "a plain tensor") for how in (expected, found))
        raise ValueError(f"{name} must be distributed as its parameter, {expected_text}, got {found_text}")
    if found and any(placement.is_partial() for placement in found[0]):
        raise ValueError(f"{name} must be sharded or replicated, got {found[0]}; redistribute it first")


def refuse_flat_parts(kind: str, params: Iterable[Tensor], instead: str = "") -> None:
    """The older FSDP leaves each rank plain, flat slices, which do not say who has the rest."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    flattened = list(filter(_is_flattened, params))
    are_parts = (p.dim() == 1 and p.shape != getattr(p, "_unpadded_unsharded_size", None) for p in flattened)
    if flattened and all(are_parts) and torch.distributed.get_world_size() > 1:
        raise ValueError(
            f"{kind} needs the norms of whole tensors, and FullyShardedDataParallel gives it only this rank's parts: "
            f"shard the model with fully_shard{instead}"
        )


def local(batch: Batch) -> Batch:
    for name, column in zip(RULES[batch.rule].streams, batch.columns, strict=False):
        for row, (tensor, first) in enumerate(zip(column, batch.columns[0], strict=True)):
            check_alike(f"the {name} of tensor {row}", tensor, first)
    columns: Sequence[Sequence[Any]] = batch.columns
    return batch._replace(columns=[[t.to_local() if _is_sharded(t) else t for t in column] for column in columns])


def _combine_across_ranks(tensors: Sequence[Any], found: Tensor, combine: str) -> None:
    """One all-reduce for each axis of a mesh along which some tensors are sharded. Replicas already agree."""
    rows_along: dict[tuple[Any, int], list[int]] = defaultdict(list)
    for row, tensor in enumerate(tensors):
        for axis, placement in enumerate(tensor.placements if _is_sharded(tensor) else ()):
            if not placement.is_replicate():
                rows_along[tensor.device_mesh, axis].append(row)
    operation = torch.distributed.ReduceOp.SUM if combine == "sum" else torch.distributed.ReduceOp.MAX
    for (mesh, axis), rows in rows_along.items():
        if len(rows) == len(found):
            torch.distributed.all_reduce(found, operation, mesh.get_group(axis))
        else:  # views and not an index, which the host would have to upload
            views = [found[row] for row in rows]
            gathered = torch.stack(views)
            torch.distributed.all_reduce(gathered, operation, mesh.get_group(axis))
            torch._foreach_copy_(views, gathered.unbind())


def finish(batches: Sequence[Batch], found: Tensor) -> None:
    for batch in batches:
        for column in batch.columns[: len(RULES[batch.rule].written)]:
            torch.autograd.graph.increment_version(column)  # a DTensor's does not follow its shard's
    if found.numel():
        tensors = [tensor for batch in batches for tensor in batch.columns[0]]
        _combine_across_ranks(tensors, found, RULES[batches[0].rule].combine)
