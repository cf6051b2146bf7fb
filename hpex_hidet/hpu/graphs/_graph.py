"""`HPUGraph`: a capture of any stretch of code, replayed on the same tensors."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage

from hpex_hidet._ops._core import capture
from hpex_hidet._runtime import card
from hpex_hidet.hpu._streams import Stream, StreamContext, current_stream
from hpex_hidet.hpu.graphs._by_hand import copy_to
from hpex_hidet.hpu.graphs._cuda import Runner
from hpex_hidet.hpu.graphs._optimizers import CapturedOptimizer
from hpex_hidet.hpu.graphs._program import Program
from hpex_hidet.hpu.graphs._recorder import Recorder
from hpex_hidet.hpu.graphs._tape import Layout, Ref, Slot, Step, storage_key


def is_current_stream_capturing() -> bool:
    return capture.is_under_way()


def _tensors(name: str, value: object) -> list[Tensor]:
    if not isinstance(value, tuple | list) or not all(isinstance(item, Tensor) for item in value):
        raise TypeError(f"{name} must be a list or tuple of tensors, got {type(value).__name__}")
    return list(value)


def _copy_back(slot: Slot) -> list[Step]:
    """A replay works in fresh memory, and ends by updating the captured tensors that are still in use."""
    if (storage := slot.storage()) is None or not storage.nbytes():
        return []
    whole = Layout.flat(storage, slot.layout.dtype)
    return [Step(torch.ops.aten.copy_.default, (whole.over(storage), Ref(slot, whole)), {})]


def _memory_of(storage: UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.nbytes()


def _refuse_moved(slot: Slot) -> NoReturn:
    raise RuntimeError(
        f"a captured tensor of shape {list(slot.layout.size)} has moved to other memory, as after .to() or "
        "`.data =`: capture again"
    )


class HPUGraph:
    """Unlike a CUDA graph's, a capture computes its results, and may be on any stream."""

    def __init__(self) -> None:
        self._capture: ExitStack | None = None
        self.reset()

    def reset(self) -> None:
        """Frees the graph, and abandons a capture that is under way."""
        self._stop_recording()
        self._recorder: Recorder | None = None
        self._runner: Runner | None = None
        self._inputs: list[Tensor] = []
        self._watched: list[tuple[weakref.ref[Tensor], Slot, int]] = []
        self._updated: list[tuple[Slot, UntypedStorage, tuple[int, int]]] = []
        """What the capture made and the runner writes to, with its address and size."""
        self._outputs: set[int] | None = None
        self._optimizers: list[CapturedOptimizer] = []

    def _stop_recording(self) -> None:
        recording, self._capture = self._capture, None
        if recording:
            recording.close()

    def capture_begin(self, dry_run: bool = False) -> None:
        """With `dry_run`, `capture_end` puts older tensors and the random generators back as they were."""
        if self._capture or capture.is_under_way():
            raise RuntimeError("capture_begin() came during another capture: end that one, or reset() its graph")
        self._recorder, self._outputs = Recorder(undoes=bool(dry_run)), None
        self._runner, self._updated = None, []
        self._capture = ExitStack()
        self._capture.enter_context(self._recorder.recording(raises_refusals=True))

    def capture_end(self) -> None:
        if not (self._capture and self._recorder):
            raise RuntimeError("capture_end() needs a capture_begin() before it")
        if not self._recorder.is_current():
            raise RuntimeError("capture_end() must be called on the thread that called capture_begin()")
        self._stop_recording()
        recorder = self._recorder
        if recorder.fatal:
            self.reset()
            raise RuntimeError(f"the code ran, but cannot be an HPU graph, as {recorder.fatal[0]}")
        # A tensor that was empty moves when an op resizes it.
        self._watched = [each for each in recorder.outsiders if 0 not in each[1].layout.size]
        self._optimizers = list(map(CapturedOptimizer, recorder.optimizers))
        if recorder.frozen:
            message = f"replays of this HPU graph may differ from running its code, as {recorder.frozen[0]}"
            warnings.warn(message, stacklevel=2)

    def _captured(self, method: str) -> Recorder:
        if self._recorder is None or self._capture:
            raise RuntimeError(f"{method}() needs a finished capture")
        return self._recorder

    def _check_unchanged(self) -> None:
        for reference, slot, address in self._watched:
            if (tensor := reference()) is None:  # a view of it may still free the memory
                is_moved = slot.held is not None and slot.held.data_ptr() + slot.layout.first_byte != address
            else:
                is_moved = tensor.data_ptr() != address
            if is_moved:
                _refuse_moved(slot)
        for slot, storage, memory in self._updated:
            if _memory_of(storage) != memory:
                _refuse_moved(slot)
        for optimizer in self._optimizers:
            optimizer.prepare_replay()

    def _prepare(self, recorder: Recorder) -> Runner:
        made = [slot for slot in recorder.slots.values() if slot.held is None]
        made = [slot for slot in made if self._outputs is None or slot.key in self._outputs]
        self._updated = [(slot, kept, _memory_of(kept)) for slot in made if (kept := slot.storage()) is not None]
        copies = [step for slot in made for step in _copy_back(slot)]
        away = [slot for slot in made if slot.device != card.device() and slot.varies and slot.storage() is not None]
        needs_host = recorder.needs_host + [f"it keeps a tensor on {slot.device}" for slot in away]
        return Runner(Program(recorder.steps + copies), [], needs_host)

    def replay(self, asynchronous: bool = False) -> None:
        """Does the captured work again, from what its tensors hold now. `asynchronous` has no meaning here."""
        recorder = self._captured("replay")
        with torch._C.DisableTorchFunction():
            self._check_unchanged()
            self._runner = self._runner or self._prepare(recorder)
        self._runner.run([])

    def _replay_on(self, captured: list[Tensor], name: str, given: list[Tensor]) -> None:
        slots = self._captured("replay").slots
        if (shapes := [list(tensor.shape) for tensor in captured]) != (got := [list(t.shape) for t in given]):
            raise ValueError(f"{name} must have tensors of shapes {shapes}, got {got}")
        copy_to(captured, given)
        self.replay()
        written = [n for n, tensor in enumerate(captured) if (s := slots.get(storage_key(tensor))) and s.is_written]
        copy_to([given[number] for number in written], [captured[number] for number in written])

    def replayV2(self, static_tlist: Sequence[Tensor], tlist: Sequence[Tensor], asynchronous: bool = False) -> None:
        """Copies `tlist` into the captured tensors `static_tlist`, and replays."""
        self._replay_on(_tensors("static_tlist", static_tlist), "tlist", _tensors("tlist", tlist))

    def replayV3(self, tlist: Sequence[Tensor], asynchronous: bool = False) -> None:
        """`replayV2` for the marked inputs: all of them, or those in `get_user_input_match_indices()`."""
        given, used = _tensors("tlist", tlist), sorted(self.get_user_input_match_indices())
        self._replay_on(self._inputs if len(given) != len(used) else [self._inputs[n] for n in used], "tlist", given)

    def mark_user_inputs(self, static_tlist: Sequence[Tensor]) -> None:
        """Names the tensors that `replayV3` fills."""
        self._inputs = _tensors("static_tlist", static_tlist)

    def mark_user_outputs(self, static_tlist: Sequence[Tensor]) -> None:
        """Of the tensors that the capture made, replays will update only these."""
        self._outputs = set(map(storage_key, _tensors("static_tlist", static_tlist)))
        self._runner, self._updated = None, []

    def get_user_input_match_indices(self) -> set[int]:
        """The positions of the marked inputs that the capture used."""
        slots = self._captured("get_user_input_match_indices").slots
        return {number for number, tensor in enumerate(self._inputs) if storage_key(tensor) in slots}

    def clear_inputs(self) -> None:
        """Has no meaning here: replays read the captured inputs, so only `reset` frees them."""


@dataclass(eq=False)
class CachedParams:
    """A graph with the inputs and outputs that it was captured on."""

    graph_inputs: Any
    graph_outputs: Any
    graph: HPUGraph
    asynchronous: bool = False


@contextmanager
def graph(hpu_graph: HPUGraph, stream: Stream | None = None, dry_run: bool = False) -> Iterator[None]:
    """Captures a `with` block, on `stream` if one is given. After an exception the graph is empty."""
    if not isinstance(hpu_graph, HPUGraph):
        raise TypeError(f"hpu_graph must be an HPUGraph, got {type(hpu_graph).__name__}")
    with ExitStack() as streams:
        if stream is not None:
            streams.enter_context(_ordered_on(stream))
        hpu_graph.capture_begin(dry_run)
        try:
            yield
        except BaseException:
            hpu_graph.reset()
            raise
        hpu_graph.capture_end()


@contextmanager
def _ordered_on(stream: Stream) -> Iterator[None]:
    """The captured work really runs, so it must follow what came before, and precede what comes after."""
    outer = current_stream()
    with StreamContext(stream):
        stream.wait_stream(outer)
        try:
            yield
        finally:
            outer.wait_stream(stream)
