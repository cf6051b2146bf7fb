"""A tape, ready to replay: as native calls where it is all on the CPU, and otherwise as a Python function."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core.bypass import are_ops_watched
from hpex_hidet._runtime import events, plans
from hpex_hidet.hpu.graphs import _source
from hpex_hidet.hpu.graphs._listing import Listing
from hpex_hidet.hpu.graphs._native.binding import NativeReplay, bound
from hpex_hidet.hpu.graphs._tape import Layout, Ref, Step


def _decline(inputs: Sequence[Tensor]) -> None:
    return None


_UNBOUND = -1, _decline


def _circumstances() -> Hashable:
    """What our ops' launches depend on, besides their arguments."""
    return plans.era, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


class Program:
    """Takes a tensor for each of `inputs`, laid out alike but at any offset, and returns one for each of `outputs`.

    Of the recording it keeps only the outside storages that are not inputs.
    """

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Ref] = (), outputs: Sequence[Ref] = ()) -> None:
        self._listing = listing = Listing(steps, inputs, outputs)
        self.peak_bytes = listing.peak_bytes()
        self.written = [number for number, ref in enumerate(inputs) if ref.slot.is_written]
        self.input_devices = [ref.slot.device for ref in inputs]
        self.devices = listing.devices
        self._is_on_cpu = all(device.type == "cpu" for device in (*self.devices, *self.input_devices))
        self._planned_in = _circumstances()
        self._native: tuple[int, NativeReplay] = _UNBOUND
        """With the era of the plans that it is bound to. It gives None for a call that Python must make."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        era, replay = self._native
        if era == plans.era and not events.listeners and (outputs := replay(inputs)) is not None:
            return outputs
        return self._bind_or_run_in_python(inputs)

    def _bind_or_run_in_python(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self._is_on_cpu or events.listeners or plans.is_observed() or are_ops_watched():
            return self._in_python(inputs)
        if self._planned_in != (now := _circumstances()):  # this run has the ops plan again, for the next to bind
            self._planned_in, self._native = now, _UNBOUND
        elif self._native is _UNBOUND:
            self._native = plans.era, bound(self._listing) or _decline
            return self(inputs)
        return self._in_python(inputs)

    @functools.cached_property
    def _in_python(self) -> Callable[[Sequence[Tensor]], list[Tensor]]:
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
