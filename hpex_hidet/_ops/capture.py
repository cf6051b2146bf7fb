"""Keeping host bookkeeping out of graphs, which would replay it wrongly."""

import torch
from torch._compile import _disable_dynamo

never_traced = _disable_dynamo
"""`torch.compiler.disable`, without the second that it takes to import the compiler."""


def is_under_way() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse(what: str, why: str) -> None:
    if is_under_way():
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph, as {why}")
