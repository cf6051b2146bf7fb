"""Runs a program as a CUDA graph where it can, and op by op where it cannot.

It is the tape that is captured, and not the user's code. So the kernels are warm, autograd is not involved, and the
user's stream does not matter.
"""

import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from hpex_hidet._ops import capture
from hpex_hidet._runtime import card
from hpex_hidet.hpu.graphs._program import Program, flat
from hpex_hidet.hpu.graphs._tape import untracked

_capturing = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: tuple[int, int]) -> None:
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
def _captured_into(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
    with _capturing, torch.cuda.device(device):
        current, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(current)
        torch.cuda.set_stream(side)
        try:
            torch.cuda.current_blas_handle()  # which cannot be made during a capture
            graph.capture_begin(pool := torch.cuda.graph_pool_handle(), capture_error_mode="thread_local")
            try:
                yield
            finally:
                _end_capture(graph, device, pool)
        finally:
            torch.cuda.set_stream(current)
            current.wait_stream(side)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def _like(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    return buffer.as_strided(tensor.shape, tensor.stride(), offset)


class _Graph:
    """The inputs in `bound` are used where they lie. The others pass through buffers, of `spans` elements each."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], spans: Sequence[int], bound: Sequence[int]) -> None:
        self._spans, self._addresses = spans, {number: inputs[number].data_ptr() for number in bound}
        self._buffers = {n: t.new_zeros(spans[n]) for n, t in enumerate(inputs) if n not in self._addresses}
        self._written = [number for number in program.written if number in self._buffers]
        self._device, self._graph, self.replays = card.device(), torch.cuda.CUDAGraph(), 0
        staged = [_like(t, self._buffers[n], 0) if n in self._buffers else t for n, t in enumerate(inputs)]
        with _captured_into(self._graph, self._device):
            self._outputs = program(staged)
        self._stream = torch.cuda.current_stream(self._device)

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return all(inputs[number].data_ptr() == address for number, address in self._addresses.items())

    def replay(self, inputs: Sequence[Tensor], lent: int) -> list[Tensor]:
        if (stream := torch.cuda.current_stream(self._device)) != self._stream:
            stream.wait_stream(self._stream)  # the last replay may still be using the buffers
            self._stream = stream
        spans = {number: inputs[number].as_strided((self._spans[number],), (1,)) for number in self._buffers}
        _copy(list(self._buffers.values()), list(spans.values()))
        self._graph.replay()
        self.replays += 1
        _copy([spans[number] for number in self._written], [self._buffers[number] for number in self._written])

        given = self._outputs[: len(self._outputs) - lent]
        sources = list(map(flat, given))
        copies = list(map(torch.empty_like, sources))
        _copy(copies, sources)
        outputs = [_like(t, copy, int(t.storage_offset())) for t, copy in zip(given, copies, strict=True)]
        return outputs + [tensor.detach() for tensor in self._outputs[len(given) :]]


class Runner:
    """Outputs are the caller's to keep, except the last `lent`, which the next `run` may overwrite.

    Inputs that the program writes, such as a KV cache, and the last `borrowed`, are expected to stay where they are.
    """

    def __init__(
        self, program: Program, spans: Sequence[int], needs_host: Sequence[str], *, lent: int = 0, borrowed: int = 0
    ) -> None:
        self.program, self._spans, self._lent = program, spans, lent
        self._bound = sorted({*program.written, *range(len(spans) - borrowed, len(spans))})
        self.uses_cuda = card.is_gpu() and card.device() in program.devices
        self._graph: _Graph | None = None
        lent_to_it = range(len(spans) - borrowed, len(spans)) if self.uses_cuda else ()
        self._seeds = [number for number in lent_to_it if program.input_devices[number].type == "cpu"]
        self._lock = threading.Lock()
        if self.uses_cuda and needs_host:
            self._give_up(needs_host[0])

    def _give_up(self, reason: str) -> None:
        self.uses_cuda = False
        warnings.warn(f"an HPU graph is replayed op by op, and not as a CUDA graph, as {reason}", stacklevel=1)

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        if self._graph and self._graph.replays == 1:
            self._bound = []  # they move at every call, and copying them costs less than capturing again
        self._graph = None
        try:
            self._graph = _Graph(self.program, inputs, self._spans, self._bound)
        except RuntimeError as error:
            self._give_up(f"its capture failed: {str(error.__context__ or error).partition(chr(10))[0]}")

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self.uses_cuda and not capture.is_under_way():
            with self._lock, torch._C.DisableTorchFunction(), untracked():
                if not (self._graph and self._graph.fits(inputs)):
                    self._capture(inputs)
                if self._graph:
                    return self._graph.replay(inputs, self._lent)
        return self.run_op_by_op(inputs)

    def run_op_by_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Attention leaves its seed on the GPU in a CUDA graph, but outside one its backward reads a host pointer."""
        if self._seeds:
            inputs = [tensor.cpu() if number in self._seeds else tensor for number, tensor in enumerate(inputs)]
        return self.program(inputs)
