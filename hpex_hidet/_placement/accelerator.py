"""A device by name, for torch and for TensorFlow."""

import importlib
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from hpex_hidet._runtime import card

_NAMES = re.compile(r"cpu|(mps|hpu)(:0)?|(cuda|gpu)(:(0|[1-9][0-9]*))?")


def move(tensor: Tensor, device: torch.device, pin_memory: bool) -> Tensor:
    """The tensor itself if it is there already. Gradients flow back."""
    if pin_memory and device.type == "cuda" and tensor.is_cpu and tensor.layout is torch.strided:
        # Pinning keeps the strides, and cannot write to a broadcast tensor's overlapping elements.
        dense = tensor.contiguous() if 0 in tensor.stride() else tensor
        return dense.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _indexed(kind: str, index: int) -> str:
    if not isinstance(index, int) or isinstance(index, bool):
        raise TypeError(f"index must be an int, got {type(index).__name__}")
    if index < 0:
        raise ValueError(f"index must be at least 0, got {index}")
    return f"{kind}:{index}"


@dataclass(frozen=True, init=False)
class Accelerator:
    """A device, and whether host tensors are pinned on their way to it. The device need not exist until it is used."""

    device: str
    pin_memory: bool

    def __init__(self, device: str | torch.device = "cpu", *, pin_memory: bool = False) -> None:
        if not isinstance(device, str | torch.device):
            raise TypeError(f"device must be a str or a torch.device, got {type(device).__name__}")
        if not _NAMES.fullmatch(name := str(device).strip().lower()):
            raise ValueError(
                f"device must be 'cpu', 'cuda', 'cuda:N', 'gpu', 'gpu:N', 'mps' or 'hpu', got {str(device)!r}"
            )
        if not isinstance(pin_memory, bool):
            raise TypeError(f"pin_memory must be a bool, got {type(pin_memory).__name__}")
        object.__setattr__(self, "device", name)
        object.__setattr__(self, "pin_memory", pin_memory)

    @classmethod
    def cpu(cls) -> Self:
        return cls("cpu")

    @classmethod
    def cuda(cls, index: int = 0, pin_memory: bool = False) -> Self:
        return cls(_indexed("cuda", index), pin_memory=pin_memory)

    @classmethod
    def gpu(cls, index: int = 0, pin_memory: bool = False) -> Self:
        return cls(_indexed("gpu", index), pin_memory=pin_memory)

    @classmethod
    def mps(cls) -> Self:
        return cls("mps")

    @classmethod
    def hpu(cls, pin_memory: bool = False) -> Self:
        """The process's own GPU, or the CPU where there is none."""
        return cls("hpu", pin_memory=pin_memory)

    @classmethod
    def best(cls, pin_memory: bool = False) -> Self:
        """The process's own GPU, else Apple's, else the CPU."""
        if card.is_gpu():
            return cls.gpu(card.device().index, pin_memory)
        return cls("mps" if cls.mps().is_available() else "cpu", pin_memory=pin_memory)

    def get_config(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        if not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict, got {type(config).__name__}")
        if "device" not in config or not config.keys() <= {"device", "pin_memory"}:
            raise ValueError(f"config must have the key 'device', and may have 'pin_memory', got {list(config)}")
        return cls(**config)

    def is_available(self) -> bool:
        kind, _, index = self.device.partition(":")
        if kind in ("cuda", "gpu"):
            return torch.cuda.is_available() and int(index or 0) < torch.cuda.device_count()
        return kind != "mps" or torch.backends.mps.is_available()

    def torch_device_str(self) -> str:
        return str(card.device()) if self.device.startswith("hpu") else self.device.replace("gpu", "cuda")

    def _torch_device(self) -> torch.device:
        if not self.is_available():
            found = "no MPS device" if self.device.startswith("mps") else f"{torch.cuda.device_count()} CUDA GPUs"
            raise RuntimeError(f"device {self.device!r} is not available: torch finds {found}")
        return torch.device(self.torch_device_str())

    def setup_torch_model(self, module: nn.Module) -> None:
        """Moves the whole module in place. `place` also heeds its submodules' settings."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        module.to(self._torch_device())

    def move_torch_tensor(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")
        return move(tensor, self._torch_device(), self.pin_memory)

    def tf_device_str(self) -> str:
        """TensorFlow has no MPS, and gets the CPU instead."""
        kind, _, index = self.torch_device_str().partition(":")
        return f"/GPU:{index or 0}" if kind == "cuda" else "/CPU:0"

    def tf_device_scope(self) -> AbstractContextManager[Any]:
        try:
            tensorflow = importlib.import_module("tensorflow")
        except ModuleNotFoundError as error:
            if error.name != "tensorflow":
                raise
            raise ModuleNotFoundError("tf_device_scope needs TensorFlow: pip install tensorflow") from None
        return tensorflow.device(self.tf_device_str())
