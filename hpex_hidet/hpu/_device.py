"""Questions about the card. A process owns one, and knows it as `hpu:0`."""

import os
from contextlib import ExitStack
from typing import Self

import torch
from torch import Tensor

from hpex_hidet._runtime import card
from hpex_hidet.hpu import _backends
from hpex_hidet.hpu._arguments import DeviceLike, device_index
from hpex_hidet.hpu._backends.facts import Hardware
from hpex_hidet.hpu._untraced import untraced

_SYNC_DEBUG_MODES = ("default", "warn", "error")


def is_available() -> bool:
    """Always true: where there is no GPU, the host is the card."""
    return True


@untraced
def init() -> None:
    """Takes the card now, and not at its first use."""
    card.device()


def is_initialized() -> bool:
    return card.is_open


def device_count() -> int:
    """The cards that the job may use, one for each process. It does not take a card."""
    return len(card.modules())


def current_device() -> int:
    return 0


@untraced
def set_device(device: DeviceLike) -> None:
    """Before the card's first use, chooses it among the job's cards. Index 0 always means the process's own."""
    if _means_no_device(device):
        return
    if (index := device_index(device)) and card.is_gpu():
        module = card.modules()[index]
        if not card.is_open:
            os.environ["HLS_MODULE_ID"] = str(module)
        elif card.device().index != module:
            raise RuntimeError(f"set_device({device!r}) must come before any use of the card, which is {card.device()}")
    card.make_current()


def _means_no_device(device: DeviceLike) -> bool:
    """As in torch.cuda: -1 is the index of a host tensor, and the local rank where there is no launcher."""
    return isinstance(device, int) and device < 0


@untraced
class device:
    """Makes the card the current CUDA device for the length of a `with` block. A negative index does nothing."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = -1 if _means_no_device(device) else device_index(device)
        self._entered = ExitStack()

    def __enter__(self) -> None:
        if self.idx >= 0:
            self._entered.enter_context(_backends.current().selected())

    def __exit__(self, *exception: object) -> None:
        self._entered.close()


@untraced
class device_of(device):
    """`device` for a tensor or a storage. It does nothing for one that is not on the card."""

    def __init__(self, obj: Tensor | torch.UntypedStorage) -> None:
        if not isinstance(place := getattr(obj, "device", None), torch.device):
            raise TypeError(f"obj must be a tensor or a storage, got {type(obj).__name__}")
        super().__init__(0 if place == card.device() else -1)


@untraced
def synchronize(device: DeviceLike = None) -> None:
    """Waits for the work on all of the card's streams."""
    device_index(device)
    _backends.current().synchronize()


@untraced
def _hardware(device: DeviceLike) -> Hardware:
    device_index(device)
    return _backends.current().hardware


def get_device_name(device: DeviceLike = None) -> str:
    """In Gaudi mode "GAUDI3", and otherwise the name of the GPU or the processor."""
    if card.poses_as_gaudi:
        device_index(device)
        return "GAUDI3"
    return _hardware(device).name


def get_device_capability(device: DeviceLike = None) -> str:
    """A string, as on a Gaudi: a GPU's compute capability, such as "9.0", or the host's instruction set."""
    return _hardware(device).capability


class _Properties(str):
    """A string, as on a Gaudi, with the attributes that libraries read from CUDA's."""

    name: str
    total_memory: int
    multi_processor_count: int

    @classmethod
    def of(cls, hardware: Hardware, name: str) -> Self:
        about = cls(f"({', '.join(f'{key}={value}' for key, value in hardware._asdict().items())})")
        about.name, about.total_memory, about.multi_processor_count = name, hardware.total_memory, hardware.processors
        return about


def get_device_properties(device: DeviceLike = None) -> _Properties:
    """Describes the real hardware, in Gaudi mode too."""
    return _Properties.of(_hardware(device), get_device_name(device))


def is_bf16_supported() -> bool:
    return _backends.current().supports_bfloat16()


def can_device_access_peer(device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Whether one of the job's cards can read another's memory."""
    first, second = device_index(device), device_index(peer_device)
    if first == second or not card.is_gpu():
        return False
    modules = card.modules()
    return torch.cuda.can_device_access_peer(modules[first], modules[second])


def get_arch_list() -> list[str]:
    """The architectures that torch was built for, or the host's instruction set."""
    return torch.cuda.get_arch_list() if card.is_gpu() else [get_device_capability()]


def get_gencode_flags() -> str:
    """The nvcc flags that torch was built with. Empty on the host."""
    return torch.cuda.get_gencode_flags() if card.is_gpu() else ""


def utilization(device: DeviceLike = None) -> int:
    """How busy the card has lately been, in percent. On a GPU, torch needs the package nvidia-ml-py for this."""
    device_index(device)
    return _backends.current().utilization()


def get_sync_debug_mode() -> int:
    return _backends.current().sync_debug_mode()


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Makes an op that waits for the GPU warn (1) or raise (2). Nothing waits on the host."""
    mode = _SYNC_DEBUG_MODES.index(debug_mode) if debug_mode in _SYNC_DEBUG_MODES else debug_mode
    if not isinstance(mode, int) or not 0 <= mode < len(_SYNC_DEBUG_MODES):
        raise ValueError(f"debug_mode must be 0, 1, 2 or one of {', '.join(_SYNC_DEBUG_MODES)}, got {debug_mode!r}")
    _backends.current().set_sync_debug_mode(mode)
