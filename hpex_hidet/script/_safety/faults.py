"""The record in which a program describes the first test that fails, and the error that it becomes.

The CPU and the emulator have written it when the launch returns. A GPU writes it into the host's memory whenever it
runs, in a graph's replay too, and then rings a bell. So each later call looks at one word, and nothing waits.
"""

import atexit
import ctypes
import sys
import threading
from collections.abc import Sequence
from typing import Any, cast

import torch

from hpex_hidet._ops._core import capture
from hpex_hidet._runtime.device import CudaDevice, Device, Fault
from hpex_hidet.script._errors import KernelError, Location
from hpex_hidet.tuning._users import FAULT_WORDS

Sites = Sequence[tuple[Location, str]]
CLAIMED, SITE, INDEX, SIZE, BELL = 0, 1, 2, 3, 7
"""A record's words. Sites count from 1, and the bell is an address or 0."""

_Words = ctypes.c_int64 * FAULT_WORDS
_RECORDS_AT_A_TIME = 64


def explained(words: Any, sites: Sites, note: str = "") -> KernelError | None:
    if not words[SITE]:
        return None
    location, message = sites[words[SITE] - 1]
    return location.error(message.format(index=words[INDEX], size=words[SIZE]) + note)


class Record:
    def __init__(self, sites: Sites, words: Any, is_late: bool = False) -> None:
        self._sites, self._words, self.is_late = sites, words, is_late
        self.memory = Fault.from_address(ctypes.addressof(words))

    def take(self) -> KernelError | None:
        """Leaves it ready for the next fault."""
        note = "; an earlier launch on the GPU found that, and skipped the step" if self.is_late else ""
        if error := explained(self._words, self._sites, note):
            self._words[SITE] = 0
            self._words[CLAIMED] = 0
        return error


class _Mailbox:
    """One GPU's records. Each belongs to a program for good, as a captured graph may hold its address."""

    def __init__(self, device: CudaDevice) -> None:
        self.device, self._spare = device, list[Any]()
        self.bell = ctypes.c_int64.from_address(ctypes.addressof(self._new_words()))
        self.records: dict[int, Record] = {}

    def _new_words(self) -> Any:
        if not self._spare:
            start = self.device.host_memory(size := ctypes.sizeof(_Words) * _RECORDS_AT_A_TIME)
            ctypes.memset(start, 0, size)
            self._spare += (_Words * _RECORDS_AT_A_TIME).from_address(start)
        return self._spare.pop()

    def record_for(self, sites: Sites) -> Record:
        if id(sites) not in self.records:
            (words := self._new_words())[BELL] = ctypes.addressof(self.bell)
            self.records[id(sites)] = Record(sites, words, is_late=True)
        return self.records[id(sites)]

    def take(self) -> KernelError | None:
        self.bell.value = 0
        for record in self.records.values():
            if error := record.take():
                self.bell.value = 1  # there may be more
                return error
        return None


_mailboxes: dict[Device, _Mailbox] = {}
_lock = threading.Lock()


def record_for(sites: Sites, device: Device) -> Record:
    if not getattr(device, "is_hardware", False):
        return Record(sites, _Words())
    with _lock:
        if device not in _mailboxes:
            _mailboxes[device] = _Mailbox(cast(CudaDevice, device))
        return _mailboxes[device].record_for(sites)


def raise_late() -> None:
    """Raises a fault that a GPU has reported by now."""
    for mailbox in tuple(_mailboxes.values()):
        if mailbox.bell.value:
            with _lock:
                error = mailbox.take()
            if error:
                raise error


def synchronize() -> None:
    """Waits for the GPUs that run your kernels, and raises `KernelError` if one has found a mistake.

    Without this, the error comes from the first call of any kernel after the GPU has got that far.
    """
    capture.refuse("script.synchronize", "it waits for the GPU")
    for device in tuple(_mailboxes):
        if device.target.kind == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize(cast(Any, device).index)
    raise_late()


@atexit.register
def _report_what_is_left() -> None:
    for mailbox in _mailboxes.values():
        while error := mailbox.take():
            print(f"hpex_hidet.script.KernelError: {error}", file=sys.stderr)
