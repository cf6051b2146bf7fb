"""Runs a program as a CUDA graph where it can, and op by op where it cannot.

It is the tape that is captured, and not the user's code. So the kernels are warm, autograd is not involved, and the
user's stream does not matter.
"""

import threading
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hpex_hidet._ops._core import capture
from hpex_hidet._runtime import card
from hpex_hidet.hpu.graphs._capturing import captured
from hpex_hidet.hpu.graphs._memory import Pool, is_unowned, memory_of, unowned
from hpex_hidet.hpu.graphs._program import Program, flat
from hpex_hidet.hpu.graphs._tape import untracked

_one_at_a_time = threading.Lock()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def _like(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    return buffer.as_strided(tensor.shape, tensor.stride(), offset)


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each lies in a copy of its whole storage, just as it did in the original."""
    sources = list(map(flat, tensors))
    copies = list(map(torch.empty_like, sources))
    _copy(copies, sources)
    return [_like(t, copy, int(t.storage_offset())) for t, copy in zip(tensors, copies, strict=True)]


def _buffer(like: Tensor, elements: int) -> Tensor:
    """In deterministic mode torch fills new tensors with NaN, which each replay would do again, over its inputs."""
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        return like.new_empty(elements)
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


class _Graph:
    """The inputs in `spans` pass through buffers of so many elements. The others are used where they lie."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], spans: dict[int, int], pool: Pool) -> None:
        self._spans, self._written = spans, [number for number in program.written if number in spans]
        self._addresses = {number: tensor.data_ptr() for number, tensor in enumerate(inputs) if number not in spans}
        with captured(device := card.device(), pool.handle) as graph:
            buffers = {number: _buffer(inputs[number], span) for number, span in spans.items()}
            outputs = program([_like(t, buffers[n], 0) if n in buffers else t for n, t in enumerate(inputs)])

        def released(tensor: Tensor) -> Tensor:
            return unowned(tensor, graph) if tensor.device == device and tensor.untyped_storage().nbytes() else tensor

        self._buffers = {number: released(buffer) for number, buffer in buffers.items()}
        self._graph, self._outputs, self.replays = graph, list(map(released, outputs)), 0

    def moved(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[number] for number, address in self._addresses.items() if inputs[number].data_ptr() != address]

    def replay(self, inputs: Sequence[Tensor], lent: int) -> list[Tensor]:
        spans = {number: inputs[number].as_strided((span,), (1,)) for number, span in self._spans.items()}
        _copy(list(self._buffers.values()), list(spans.values()))
        self._graph.replay()
        self.replays += 1
        _copy([spans[number] for number in self._written], [self._buffers[number] for number in self._written])

        given = self._outputs[: len(self._outputs) - lent]
        return copies_of(given) + [tensor.detach() for tensor in self._outputs[len(given) :]]


class Runner:
    """Outputs are the caller's to keep, except the last `lent`, for which it must hold a token from `borrow`.

    Inputs that the program writes, such as a KV cache, and the last `borrowed`, are expected to stay where they are.
    """

    def __init__(
        self, program: Program, spans: Sequence[int], needs_host: Sequence[str], *, lent: int = 0, borrowed: int = 0
    ) -> None:
        self.program, self._spans, self._lent = program, spans, lent
        self._bound = {*program.written, *range(len(spans) - borrowed, len(spans))}
        self.uses_cuda = card.is_gpu() and card.device() in program.devices
        lent_to_it = range(len(spans) - borrowed, len(spans)) if self.uses_cuda else ()
        self._seeds = [number for number in lent_to_it if program.input_devices[number].type == "cpu"]
        self._memory = memory_of(card.device())
        self._arena, self._loan = self._memory.scratch, StorageWeakRef(torch.UntypedStorage())
        self._own_pool: Pool | None = None
        if self.uses_cuda and needs_host:
            self._give_up(needs_host[0])

    def _give_up(self, reason: str) -> None:
        self.uses_cuda = False
        warnings.warn(f"an HPU graph is replayed op by op, and not as a CUDA graph, as {reason}", stacklevel=1)

    def borrow(self) -> Tensor | None:
        """A token that reserves the memory of the next `run`'s lent outputs, unless the last one is still held."""
        with _one_at_a_time:
            if not self.uses_cuda or not self._loan.expired():
                return None
            token = torch.empty(1, device="cpu")
            self._loan = StorageWeakRef(token.untyped_storage())
            if self._lent:
                if (arena := self._memory.spare_arena(self._arena)) is None:
                    return None
                if arena is not self._arena:
                    if pool := self._arena.pool():
                        pool.graphs.pop(self, None)
                    self._arena, self._own_pool = arena, None
                arena.loan = self._loan
            return token

    def _capture(self, inputs: Sequence[Tensor]) -> _Graph:
        if torch.cuda.get_allocator_backend() != "native":
            raise RuntimeError("graphs can share memory only with torch's native allocator")
        spans = {number: span for number, span in enumerate(self._spans) if number not in self._bound}
        peak_bytes = self.program.peak_bytes + sum(span * inputs[number].itemsize for number, span in spans.items())
        if (pool := self._arena.pool()) is None or pool.peak_bytes < peak_bytes:
            pool = self._own_pool = self._arena.renew(peak_bytes)
        if self not in pool.graphs:
            # A pool cannot use what the recording, or an earlier pool, has left in the allocator's cache.
            torch.cuda.synchronize(card.device())
            torch.cuda.empty_cache()
        # Any old graph goes only now, as torch cannot capture into a pool that has lost all its graphs.
        graph = pool.graphs[self] = _Graph(self.program, inputs, spans, pool)
        return graph

    def _fitting_graph(self, inputs: Sequence[Tensor]) -> _Graph | None:
        if (pool := self._arena.pool()) is None or (graph := pool.graphs.get(self)) is None:
            return None
        if not (moved := graph.moved(inputs)):
            return graph
        if graph.replays == 1 and not all(map(is_unowned, moved)):
            self._bound = set()  # they move at every call, and copying them costs less than capturing again
        return None

    def _new_graph(self, inputs: Sequence[Tensor]) -> _Graph | None:
        try:
            return self._capture(inputs)
        except RuntimeError as error:
            self._arena.clear()  # torch may refuse to capture into this pool again
            self._give_up(f"its capture failed: {str(error.__context__ or error).partition(chr(10))[0]}")
            return None

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not (self.uses_cuda or self._seeds):
            return self.program(inputs)
        if self.uses_cuda and not capture.is_under_way():
            with _one_at_a_time, torch._C.DisableTorchFunction(), untracked():
                self._memory.queue.join(stream := torch.cuda.current_stream(card.device()))
                self._arena.queue.join(stream)  # a backward pass outside any graph may be reading the last loan
                if graph := self._fitting_graph(inputs) or self._new_graph(inputs):
                    return graph.replay(inputs, self._lent)
        return self.run_op_by_op(inputs)

    def run_op_by_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Attention leaves its seed on the GPU in a CUDA graph, but outside one its backward reads a host pointer."""
        if self._seeds:
            inputs = [tensor.cpu() if number in self._seeds else tensor for number, tensor in enumerate(inputs)]
        return self.program(inputs)
