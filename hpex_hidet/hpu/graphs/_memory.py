"""The memory that CUDA graphs share.

A graph owns nothing in its pool, so each capture may take all of it and each replay may overwrite all of it. Results
are therefore copied out at once. Only activations stay, and until backward is done with them their arena is on loan,
and replays nothing else.
"""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hpex_hidet.hpu.graphs._tape import Layout

_MOST_IDLE_ARENAS = 2


def unowned(tensor: Tensor, graph: torch.cuda.CUDAGraph) -> Tensor:
    """The same memory, which later captures may take once `tensor` is gone. The pool lasts as long as this view."""
    owned = tensor.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), tensor.device, owned.nbytes())
    storage.cuda_graph = graph
    return Layout.of(tensor).over(storage)


def is_unowned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "cuda_graph")


class Queue:
    """Puts work in one order, whichever streams it is on."""

    def __init__(self) -> None:
        self._last: torch.cuda.Stream | None = None

    def join(self, stream: torch.cuda.Stream) -> None:
        if self._last is not None and self._last != stream:
            stream.wait_stream(self._last)
        self._last = stream


class Pool:
    """One of torch's pools, and the graphs in it by their users. The user that needs the most keeps it alive."""

    def __init__(self, peak_bytes: int) -> None:
        self.handle, self.peak_bytes = torch.cuda.graph_pool_handle(), peak_bytes
        self.graphs = weakref.WeakKeyDictionary[object, Any]()


class Arena:
    """Holds one pool at a time. When that goes, the other graphs in it are captured again as they are needed."""

    def __init__(self) -> None:
        self.queue = Queue()
        self.loan = StorageWeakRef(torch.UntypedStorage())
        self._pool: weakref.ref[Pool] | None = None

    def pool(self) -> Pool | None:
        return self._pool() if self._pool else None

    def clear(self) -> None:
        if pool := self.pool():
            pool.graphs.clear()
        self._pool = None

    def renew(self, peak_bytes: int) -> Pool:
        """For a larger graph. Torch can split a pool's blocks, but neither join them nor give them back."""
        self.clear()
        self._pool = weakref.ref(pool := Pool(peak_bytes))
        return pool


class CardMemory:
    def __init__(self) -> None:
        self.queue = Queue()
        self.scratch = Arena()
        """For the graphs that leave nothing behind."""
        self._for_activations: list[Arena] = []

    def spare_arena(self, last_used: Arena) -> Arena | None:
        """For activations. A graph only ever moves down the list, so graphs that are in use together soon settle.

        Graphs that overlap in ever new pairs would each end with an arena, so none is added while others lie idle.
        """
        arenas = self._for_activations
        onwards = itertools.islice(arenas, arenas.index(last_used) if last_used in arenas else 0, None)
        if (spare := next((arena for arena in onwards if arena.loan.expired()), None)) is None:
            if sum(arena.loan.expired() and arena.pool() is not None for arena in arenas) >= _MOST_IDLE_ARENAS:
                return None
            arenas.append(spare := Arena())
        return spare


@functools.cache
def memory_of(device: torch.device) -> CardMemory:
    return CardMemory()
