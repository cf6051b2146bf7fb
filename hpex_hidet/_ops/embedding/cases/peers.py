"""Other ways to do a lookup. Each prepares what a user would already have, outside the calls that are timed."""

import functools
import importlib
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hpex_hidet._ops.embedding.cases.model import Model

Peer = Callable[[Tensor, Tensor, Tensor], Tensor]

_SPARSE_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}


def _fbgemm(model: Model, device: torch.device) -> Peer:
    """The op inside `DenseTableBatchedEmbeddingBagsCodegen`, without the module's own checks."""
    starts, columns, total_D = model.layout
    layout = torch.tensor(starts, device=device), torch.tensor(columns, dtype=torch.int32, device=device), total_D
    first_rows = torch.tensor([0, *itertools.accumulate(model.rows)], device=device)
    sizes = max(model.widths), first_rows, sum(model.rows).bit_length()

    @functools.cache
    def op() -> Callable[..., Tensor]:
        importlib.import_module("fbgemm_gpu")
        found: Callable[..., Tensor] = torch.ops.fbgemm.dense_embedding_codegen_lookup_function.default
        return found

    def lookup(weights: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        settings = int(model.mean), None, None, _SPARSE_TYPES[weights.dtype]
        return op()(weights, *layout, *sizes, indices, offsets, *settings).to(weights.dtype)  # the CPU's gives float32

    return lookup


def _bag_for_each_table(model: Model) -> Peer:
    """Its backward pass also joins the tables' gradients, which a model with separate tables would not."""
    pool = functools.partial(F.embedding_bag, mode="mean" if model.mean else "sum", include_last_offset=True)

    @functools.cache
    def parts(weights: Tensor, indices: Tensor, offsets: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        pairs = zip(model.tables(weights), model.split(indices, offsets), strict=True)
        return [(indices[part], table, own) for table, (part, own) in pairs]

    return lambda *arguments: torch.cat([pool(*part) for part in parts(*arguments)], 1)


def _one_bag_for_all(model: Model) -> Peer:
    """Tables of one width can be taken as a single table, if their indices are renumbered."""
    pool = functools.partial(F.embedding_bag, mode="mean" if model.mean else "sum", include_last_offset=True)

    @functools.cache
    def renumbered(indices: Tensor, offsets: Tensor) -> Tensor:
        pairs = zip(model.split(indices, offsets), itertools.accumulate(model.rows, initial=0), strict=False)
        return torch.cat([indices[part] + first for (part, _), first in pairs])

    def lookup(weights: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        pooled = pool(renumbered(indices, offsets), weights.view(-1, model.widths[0]), offsets)
        return pooled.view(len(model.rows), -1, model.widths[0]).transpose(0, 1).flatten(1)

    return lookup


def peers(model: Model, device: torch.device) -> dict[str, Peer]:
    found = {"FBGEMM": _fbgemm(model, device), "F.embedding_bag, each table": _bag_for_each_table(model)}
    return found | ({"F.embedding_bag, once": _one_bag_for_all(model)} if len(set(model.widths)) == 1 else {})
