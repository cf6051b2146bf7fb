"""A tape, ready to replay: as native calls where it is all on the CPU, and otherwise as a Python function."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core.bypass import are_ops_watched
from hpex_hidet._runtime import events, plans
from hpex_hidet.hpu.graphs import _source
from hpex_hidet.hpu.graphs._listing import Listing
from hpex_hidet.hpu.graphs._native.binding import bound
from hpex_hidet.hpu.graphs._tape import Layout, Ref, Slot, Step

Replay = Callable[[Sequence[Tensor]], list[Tensor]]

_get_threads, _is_deterministic = torch.get_num_threads, torch._C._get_deterministic_algorithms


def _circumstances() -> Hashable:
    """What our ops' launches depend on, besides their arguments."""
    return plans.era, _get_threads(), _is_deterministic()


class Program:
    """Takes a tensor for each of `inputs`, laid out alike but at any offset, and returns one for each of `outputs`.

    Of the recording it keeps only the outside storages that are not inputs.
    """

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Ref] = (), outputs: Sequence[Slot] = ()) -> None:
        self._listing = listing = Listing(steps, inputs, outputs)
        self.peak_bytes = listing.peak_bytes()
        self.written = [number for number, ref in enumerate(inputs) if ref.slot.is_written]
        self.input_devices = [ref.slot.device for ref in inputs]
        self.devices = listing.devices
        self._is_on_cpu = all(device.type == "cpu" for device in (*self.devices, *self.input_devices))
        self._native: tuple[Hashable, Replay | None] = _circumstances(), None
        """The circumstances in which the ops last planned their launches, and the replay that was bound to those."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self._is_on_cpu or events.listeners or plans.is_observed() or are_ops_watched():
            return self._in_python(inputs)
        planned_in, replay = self._native
        if planned_in != (now := _circumstances()):
            self._native = now, None
            return self._in_python(inputs)
        if replay is None:
            self._native = now, (replay := bound(self._listing) or _source.compiled(self._listing))
        return replay(inputs)

    @functools.cached_property
    def _in_python(self) -> Replay:
        return _source.compiled(self._listing)


def flat(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return tensor.as_strided(Layout.flat(tensor.untyped_storage(), tensor.dtype).size, (1,), 0)


def spans(inputs: Sequence[Ref], steps: Sequence[Step]) -> list[int]:
    """How many elements the steps use of each input's storage, counted from the input's first."""
    ends = {ref.slot: ref.layout.end_byte for ref in inputs}
    for step in steps:
        for ref in step.operands():
            if ref.slot in ends:
                ends[ref.slot] = max(ends[ref.slot], ref.layout.end_byte)
    return [-(-(ends[ref.slot] - ref.layout.first_byte) // ref.layout.dtype.itemsize) for ref in inputs]
