"""CUDA graphs without a GPU. As real ones do, they compute nothing during capture and replay on fixed addresses.

They also keep torch's rules for memory. A capture takes the free blocks of its pool, whoever used them before. A pool
lasts as long as its graphs. cuBLAS has a workspace for each stream, which is freed with any graph from that stream.
"""

import functools
import inspect
import itertools
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from cuda.bindings import driver
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hpex_hidet._runtime import card
from hpex_hidet.hpu.graphs import _capturing, _memory
from hpex_hidet.hpu.graphs._tape import Layout

WORKSPACE_BYTES = 1 << 20
_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm
_REAL_GRAPH = torch.cuda.CUDAGraph


def _storage_at(address, size):
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _fills_new_tensors():
    return torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory


class Stream:
    def __init__(self):
        self.follows = set()
        """The replays that are sure to end before its next work."""

    def wait_stream(self, other):
        self.follows |= other.follows


class _Block:
    def __init__(self, pool, size):
        self.pool, self.memory, self.last_replay = pool, torch.UntypedStorage(size), None

    def hand_out(self, size):
        self.user = StorageWeakRef(storage := _storage_at(self.memory.data_ptr(), size))
        return storage


class _Pool:
    def __init__(self):
        self.blocks, self.users, self.is_recording = [], 0, False

    def allocate(self, size):
        free = [block for block in self.blocks if block.user.expired() and block.memory.nbytes() >= size]
        if (block := min(free, key=lambda block: block.memory.nbytes(), default=None)) is None:
            self.blocks.append(block := _Block(self, size))
        return block, block.hand_out(size)


class _Capture(TorchDispatchMode):
    """What a graph holds, which outlasts it for the tests to look at."""

    def __init__(self, gpu, pool):
        super().__init__()
        self.gpu, self.pool, self.stream, self.random_state = gpu, pool, gpu.stream, torch.get_rng_state()
        self.calls, self.originals, self.blocks, self.workspaces = [], {}, {}, set()
        self.replays, self.has_ended = 0, False

    def _in_pool(self, tensor, given):
        made = tensor.untyped_storage()
        if not made.nbytes() or made.data_ptr() in given:
            return tensor
        block, storage = self.pool.allocate(made.nbytes())
        self.blocks[storage.data_ptr()] = block
        return Layout.of(tensor).over(storage.copy_(made))

    def _fixed(self, tensor):
        """A graph knows only the address of what lies in a pool."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.blocks and not _memory.is_unowned(tensor):
            return tensor.detach()
        return Layout.of(tensor).over(_storage_at(storage.data_ptr(), storage.nbytes()))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = {(s := t.untyped_storage()).data_ptr(): s for t in _tensors((args, kwargs))}
        for address, storage in given.items():
            if address not in self.blocks and storage._cdata not in self.originals:
                self.originals[storage._cdata] = storage, storage.clone()
        if op.overloadpacket in _PRODUCTS:
            assert self.gpu.has_blas_handle, "a cold capture fails in cublasCreate"
            self.workspaces.add(self.gpu.workspace())
        result = op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return result
        result = tree_map_only(torch.Tensor, lambda tensor: self._in_pool(tensor, given), result)
        if "empty" in op.name() and not _fills_new_tensors():  # then it launches nothing
            result.untyped_storage().fill_(0)  # here the next ops really run, and may need valid indices
        else:
            self.calls.append((op, *tree_map_only(torch.Tensor, self._fixed, (args, kwargs, result))))
        self.gpu.during_capture()
        return result

    def undo(self):
        torch.set_rng_state(self.random_state)
        for storage, original in self.originals.values():
            storage[: original.nbytes()].copy_(original)
        self.originals.clear()
        for block in self.blocks.values():
            block.memory.fill_(255)

    def replay(self):
        for block in self.workspaces:
            is_kept = not block.user.expired() or block.pool.users
            assert is_kept, "the graph's cuBLAS workspace has been freed"
        for block in {*self.blocks.values(), *self.workspaces}:
            assert block.last_replay in {None, *self.gpu.stream.follows}, "two streams' replays race for memory"
            block.last_replay = self, self.replays
        self.gpu.stream.follows.add((self, self.replays))
        self.replays += 1
        with torch.no_grad(), torch._C._DisableAutocast():
            for op, args, kwargs, captured in self.calls:
                for old, new in zip(tree_leaves(captured), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.numel() and not op._schema.is_mutable:
                        old.untyped_storage().copy_(new.untyped_storage())


class _Graph:
    def __init__(self, gpu):
        self._gpu = gpu

    def capture_begin(self, pool=None, capture_error_mode="global"):
        inspect.signature(_REAL_GRAPH.capture_begin).bind(self, pool, capture_error_mode=capture_error_mode)
        gpu = self._gpu
        assert gpu.stream is not gpu.default_stream, "CUDA refuses to capture the default stream"
        is_known, pool = pool in gpu.pools, gpu.pools.setdefault(pool or gpu.graph_pool_handle(), _Pool())
        assert pool.users or not is_known, "torch cannot capture into a pool that has lost all its graphs"
        assert not pool.is_recording, "after a failed capture, torch's host allocator still records to the pool"
        pool.users, pool.is_recording, gpu.allocating = pool.users + 1, True, pool
        self._capture = _Capture(gpu, pool).__enter__()
        gpu.graphs.append(self._capture)

    def capture_end(self):
        gpu, capture = self._gpu, self._capture
        capture.__exit__(None, None, None)
        capture.undo()
        capture.has_ended, gpu.allocating = True, gpu.cache
        gpu.most_reserved = max(gpu.most_reserved, gpu.reserved())
        if gpu.failures:
            gpu.failures -= 1
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nmore")
        capture.pool.is_recording = False
        weakref.finalize(self, gpu.destroy, capture)

    def replay(self):
        self._capture.replay()


class Gpu:
    """Its methods stand in for the functions of `torch.cuda` that have their names."""

    def __init__(self):
        self.graphs, self.pools, self.workspaces = [], {}, {}
        self.stream = self.default_stream = Stream()
        self.allocating = self.cache = _Pool()
        self.torch_streams = [Stream() for _ in range(32)]
        self._turns, self._handles = itertools.cycle(self.torch_streams), itertools.count(1)
        self.has_blas_handle, self.most_reserved = False, 0
        self.failures = 0
        """How many of the next captures CUDA will reject."""
        self.during_capture = lambda: None

    def replays(self):
        return [graph.replays for graph in self.graphs]

    def reserved(self):
        return sum(block.memory.nbytes() for pool in (self.cache, *self.pools.values()) for block in pool.blocks)

    def workspace(self):
        if self.stream not in self.workspaces:
            self.workspaces[self.stream] = self.allocating.allocate(WORKSPACE_BYTES)
        return self.workspaces[self.stream][0]

    def destroy(self, capture):
        self.workspaces.pop(capture.stream, None)
        capture.pool.users -= 1

    def release_pool(self, device, handle):
        self.pools[handle].users -= 1

    def empty_cache(self):
        for pool in (self.cache, *self.pools.values()):
            for block in [] if pool.users else [block for block in pool.blocks if block.user.expired()]:
                block.memory.fill_(255)
                pool.blocks.remove(block)

    def current_blas_handle(self):
        self.has_blas_handle = True
        self.workspace()

    def graph_pool_handle(self):
        return 0, next(self._handles)

    def MemPool(self):
        pool = self.pools[self.graph_pool_handle()] = _Pool()
        pool.users = 1
        return pool

    @contextmanager
    def use_mem_pool(self, pool, device):
        self.allocating = pool
        yield
        self.allocating = self.cache

    def Stream(self, device=None):
        return next(self._turns)

    def ExternalStream(self, stream_ptr, device):
        return Stream()

    def current_stream(self, device=None):
        return self.stream

    def set_stream(self, stream):
        self.stream = stream

    def synchronize(self, device=None):
        """The order of replays must not rest on it, so it orders nothing."""

    def get_allocator_backend(self):
        return "native"

    def device(self, device):
        return ExitStack()


@contextmanager
def cuda_graphs():
    """Presents the host as a GPU to the graphs, through functions that have torch's real signatures."""
    gpu = Gpu()
    effects = {name: getattr(gpu, name) for name in vars(Gpu) if name[0] != "_" and hasattr(torch.cuda, name)}
    card.device()  # which stays the host
    with ExitStack() as patches:
        for name, effect in effects.items():
            patches.enter_context(mock.patch.object(torch.cuda, name, autospec=True, side_effect=effect))
        for owner, name, stand_in in (
            (torch.cuda, "CUDAGraph", functools.partial(_Graph, gpu)),
            (torch._C, "_cuda_endAllocateToPool", lambda device, pool: None),
            (torch._C, "_cuda_releasePool", gpu.release_pool),
            (driver, "cuStreamCreate", lambda flags: (driver.CUresult.CUDA_SUCCESS, driver.CUstream(1))),
            (card, "is_gpu", lambda: True),
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        for memo in (_capturing._own_stream, _capturing._workspace_pool, _memory.memory_of):
            memo.cache_clear()
            patches.callback(memo.cache_clear)
        yield gpu
    assert gpu.stream is gpu.default_stream
