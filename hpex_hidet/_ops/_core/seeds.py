"""The seeds of the random ops. Torch draws them on the device, so that `manual_seed`, checkpointing and graph replay
treat them as their own."""

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from hpex_hidet._ops._core import dispatch

_TRACER = torch._C._TorchDispatchModeKey.PROXY


def draw(device: torch.device) -> Tensor:
    """An int64 `[1]`. A compiled backward pass gets the same one, whatever else it computes again."""
    if torch.compiler.is_dynamo_compiling() or torch._C._get_dispatch_mode(_TRACER) is not None:
        return _lasting_seed_op(torch.empty(0, device=device))  # a compiler never merges calls on new empty tensors
    return _random(device)


def _random(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=device)


def _lasting_seed(beside: Tensor) -> Tensor:
    """Runs as the two passes are traced. Left to itself, a compiler that is short of memory would draw again."""
    seed = _seed_op(beside)
    if (mode := torch._C._get_dispatch_mode(_TRACER)) is not None:
        from torch._functorch import config

        # With no budget nothing is saved, on request or not. A draw that must be repeated gets its generator back.
        policy = CheckpointPolicy.MUST_SAVE if config.activation_memory_budget else CheckpointPolicy.MUST_RECOMPUTE
        node = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is _seed_op)
        node.meta["recompute"] = policy
        node.meta.setdefault("ac_graph_id", 0)
    return seed


_seed_op = dispatch.register(
    "seed(Tensor beside) -> Tensor",
    lambda beside: _random(beside.device),
    fake=lambda beside: beside.new_empty(1, dtype=torch.int64),
    tags=[torch.Tag.nondeterministic_seeded],
)
_lasting_seed_op = dispatch.register_composite("lasting_seed(Tensor beside) -> Tensor", _lasting_seed)
