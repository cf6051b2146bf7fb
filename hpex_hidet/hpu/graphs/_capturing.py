"""Captures work into a `CUDAGraph`, on one stream for the whole card."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

PoolHandle = Any

_living = weakref.WeakSet[torch.cuda.CUDAGraph]()


@functools.cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out its 32 streams in turn, so a user could have work and a cuBLAS workspace on any of those."""
    from cuda.bindings import driver

    torch.cuda.synchronize(device)  # which gives this thread the device's context
    status, handle = driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    if status:
        raise RuntimeError(f"cuStreamCreate failed with {status.name}")
    return torch.cuda.ExternalStream(int(handle), device)


@functools.cache
def _workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    return torch.cuda.MemPool()


def _prepare_blas(device: torch.device) -> None:
    """Makes cuBLAS's handles, which a capture cannot, and puts their workspaces where nothing else will ever lie.

    Graphs hold a workspace's address. Yet torch frees it whenever a graph from its stream is destroyed, and Inductor
    frees them all. In a pool of its own the memory stays a workspace, and the next capture gets it again.
    """
    with torch.cuda.use_mem_pool(_workspace_pool(device), device):
        torch.cuda.current_blas_handle()
        square = torch.zeros(16, 16, device=device)
        torch.addmm(square[0], square, square)  # with a bias it goes to cuBLASLt, which may have a workspace too


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: PoolHandle) -> None:
    """If CUDA rejects a capture, torch may leave its allocator and generator capturing, so that dropout raises."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):  # where torch has done this itself
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        with suppress(RuntimeError):  # only a capture that succeeds resets the generator
            (trivial := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=device)
            finally:
                trivial.capture_end()
        raise


@contextmanager
def captured(device: torch.device, pool: PoolHandle) -> Iterator[torch.cuda.CUDAGraph]:
    """The graphs share cuBLAS's workspaces, so no two may run at once. Nor may two threads capture at once."""
    # If the collector or another thread destroyed one of these now, the next product's workspace would be in `pool`.
    spared = list(_living)
    with torch.cuda.device(device):
        current, own = torch.cuda.current_stream(device), _own_stream(device)
        own.wait_stream(current)
        torch.cuda.set_stream(own)
        try:
            _prepare_blas(device)
            _living.add(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                _end_capture(graph, device, pool)
        finally:
            torch.cuda.set_stream(current)
            current.wait_stream(own)
            spared.clear()
