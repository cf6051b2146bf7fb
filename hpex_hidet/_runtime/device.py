"""What each launcher offers."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime.program import Program, Stage


class Table:
    """The argument for a table: 64-bit words, which are the integers and then each tensor's address."""

    def __init__(self, integers: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self.integers, self.tensors = integers, tensors
        self.words = array("q", [*integers, *map(Tensor.data_ptr, tensors)])

    def data_ptr(self) -> int:
        return self.words.buffer_info()[0]

    def check_fits(self, program: Program) -> None:
        if len(self.words) > program.table_words:
            raise ValueError(f"the table may have {program.table_words} words, got {len(self.words)}")


class Aliased:
    """For the emulator: a tensor that shares memory with another argument, so it cannot have a copy of its own."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data_ptr = tensor, tensor.data_ptr


class Fault(ctypes.c_int32):
    """A flag that a CPU kernel sets on bad data, so that good data costs the host no checks."""

    def data_ptr(self) -> int:
        return ctypes.addressof(self)


Memory = Tensor | Table | Aliased | Fault | None
Runner = Callable[[Sequence[Memory], Sequence[float]], None]
"""Runs a loaded program on its tensors (None for a null pointer) and then its scalars."""

MAX_BLOCKS = 2**31 - 1


class Device(Protocol):
    target: Target

    @property
    def name(self) -> str:
        """The model and its instruction set, which tuning results are kept under."""

    def __hash__(self) -> int: ...

    def processors(self) -> int:
        """Torch's threads on the CPU, multiprocessors on a GPU."""

    def load(self, program: Program) -> Runner: ...


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


FEW_PROCESSORS = 4
"""So few that a small call makes blocks loop as a large one would, and enough that it splits its work."""


class CudaDevice(Device, Protocol):
    """A GPU, or the emulator. It can be pickled for another process."""

    driver: str
    is_hardware: bool

    def narrowed(self) -> Device:
        """The same device, as if it had `FEW_PROCESSORS`."""

    def aside(self, place: torch.device) -> AbstractContextManager[None]:
        """Keeps a new thread's work on tensors in `place` apart from the user's streams and captures."""

    def synchronize(self) -> None:
        """Waits for that work. Raises if a fault has ended the context."""

    def host_memory(self, size: int) -> int:
        """The address of bytes that both the host and this device's kernels can reach. They are never freed."""


def argument_packer(program: Program) -> Callable[..., bytes]:
    """Packs arguments into the 8-byte slots that a host program's entry point reads."""
    codes = {"pointer": "Q", "int64": "q", "float32": "f4x", "table": "Q"}
    return struct.Struct("".join(codes[kind] for kind in program.parameters)).pack


def block_counter(stage: Stage, processors: int) -> Callable[[Sequence[Any]], int]:
    """A function from the program's arguments to the size of the stage's grid."""
    names = {"__builtins__": {}, "processors": processors}
    count: Callable[[Sequence[Any]], int] = eval(f"lambda a: {stage.blocks}", names)

    def checked(arguments: Sequence[Any]) -> int:
        if (blocks := count(arguments)) > MAX_BLOCKS:
            raise ValueError(f"the input is too large: {stage.name} can run {MAX_BLOCKS} blocks, and needs {blocks}")
        return blocks

    return checked
