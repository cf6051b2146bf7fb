"""Launches a CUDA program in the emulator, on guarded copies of its tensors."""

import ctypes
import functools
import struct
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import resources

import torch
from torch import Tensor

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import cache, compiler, cxx
from hpex_hidet._runtime.device import (
    FEW_PROCESSORS,
    Aliased,
    Fault,
    Memory,
    Runner,
    Table,
    argument_packer,
    block_counter,
)
from hpex_hidet._runtime.program import Program, Stage
from hpex_hidet._runtime.tensor_map import MAX_RANK, TensorMap, map_describer

SHARED_BYTES = {"sm_80": 163 << 10, "sm_86": 99 << 10, "sm_89": 99 << 10, "sm_90": 227 << 10, "sm_90a": 227 << 10}
_SOURCES = ("simt.h", "memory.cpp", "scheduler.cpp", "watch.cpp", "instructions.cpp")
_HOPPER_SOURCES = ("barriers.cpp", "bulk.cpp", "wgmma.cpp")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_POISONED_BYTES = 1 << 26  # the gaps of a wider view stay untouched, so that they take no memory

_lock = threading.Lock()  # the emulator's state is global


class KernelFault(RuntimeError):
    """The kernel did something that on a GPU is an error, a hang or undefined."""


@functools.cache
def _runtime() -> ctypes.CDLL:
    source = "".join((resources.files(__package__) / name).read_text() for name in _SOURCES + _HOPPER_SOURCES)
    key = compiler.cache_key("runtime", "lib", Target("emulator", "any"), source)
    if (program := cache.read(key)) is None:
        flags = ("-O2", "-ftree-vectorize", "-mf16c", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE")
        program = Program(source, [], [], *cxx.compile_library(source, flags))
        cache.write(key, program, "the emulator itself")
    library = cxx.load_library(program.binary, ctypes.RTLD_GLOBAL)  # kernels find their `simt::` symbols here
    size, unsigned = ctypes.c_size_t, ctypes.c_uint
    library.simt_allocate.argtypes = ctypes.c_int, size, size, ctypes.c_bool
    library.simt_allocate.restype = ctypes.c_void_p
    library.simt_launch.argtypes = ctypes.c_void_p, ctypes.c_char_p, unsigned, unsigned, size, unsigned, ctypes.c_void_p
    library.simt_launch.restype = ctypes.c_char_p
    return library


class _GuardedCopy:
    """A tensor's elements at the same strides and alignment, with poison between them and a guard page beside."""

    def __init__(self, tensor: Tensor, position: int, guard_start: bool) -> None:
        shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        self.original = tensor.detach().as_strided(shape, tensor.stride()).view(_INTEGERS[tensor.itemsize])
        last = sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
        span = (last + 1) * tensor.itemsize if tensor.numel() else 0
        self.address: int = _runtime().simt_allocate(position, span, tensor.data_ptr() % 16, guard_start)
        if not self.address:
            raise MemoryError(f"the emulator cannot map {span} bytes")
        self.copy = self.original
        if span:
            memory = torch.frombuffer((ctypes.c_char * span).from_address(self.address), dtype=self.original.dtype)
            if span <= _MAX_POISONED_BYTES:
                memory.fill_(-1)
            self.copy = memory.as_strided(shape, tensor.stride()).copy_(self.original)

    def write_back(self) -> None:
        if not torch.equal(self.original, self.copy):
            self.original.copy_(self.copy)


class _GuardedMemory:
    """The copies for one launch. A fault names one by its position; a table's tensors come after the arguments."""

    def __init__(self, program: Program, guard_start: bool) -> None:
        self._program, self._guard_start = program, guard_start
        self.copies: list[_GuardedCopy] = []
        self._storages: dict[int, int] = {}

    def address(self, memory: Memory, position: int) -> int:
        if memory is None:
            return 0
        if isinstance(memory, Aliased):
            start = (storage := memory.tensor.untyped_storage()).data_ptr()
            if start not in self._storages:
                self._storages[start] = self.address(
                    memory.tensor.new_empty(0, dtype=torch.int8).set_(storage), position
                )
            return self._storages[start] + int(memory.tensor.storage_offset()) * memory.tensor.itemsize
        if isinstance(memory, Table):
            memory.check_fits(self._program)
            listed = enumerate(memory.tensors, len(self._program.parameters))
            words = [*memory.integers, *(self.address(tensor, number) for number, tensor in listed)]
            memory = torch.tensor(words, dtype=torch.int64, device="cpu")
        if isinstance(memory, Fault):  # as a GPU writes to the host's memory
            return memory.data_ptr()
        self.copies.append(_GuardedCopy(memory, position, self._guard_start))
        return self.copies[-1].address


def _encoded(tensor_map: TensorMap) -> "array[int]":
    if not tensor_map.is_legal:
        raise KernelFault(f"the driver would refuse {tensor_map}")
    address, *axes = tensor_map
    return array(
        "q", [address, len(tensor_map.box), *(n for part in axes for n in (*part, *[0] * MAX_RANK)[:MAX_RANK])]
    )


class Emulator:
    """`order` arranges blocks, warps and lanes: 0 ascending, 1 descending, and any other shuffled with that seed.
    Even orders put the guard page after each buffer, and odd ones before it.

    For sm_90a it also counts, by stage, the warps' accesses to shared memory and the turns lost to bank conflicts.
    """

    driver, is_hardware = "no driver", False

    def __init__(self, arch: str, order: int = 0) -> None:
        self.target, self.order = Target("emulator", arch, SHARED_BYTES[arch]), order
        self.shared_accesses, self.bank_conflicts = Counter[str](), Counter[str]()

    @property
    def name(self) -> str:
        return str(self.target)

    def processors(self) -> int:
        return FEW_PROCESSORS

    def narrowed(self) -> "Emulator":
        return self

    def aside(self, place: torch.device) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self) -> None:
        """A launch is over when it returns, and a fault leaves nothing behind."""

    def host_memory(self, size: int) -> int:
        allocate = ctypes.CDLL(None).malloc
        allocate.restype = ctypes.c_void_p
        return int(allocate(size))

    def _stage_runner(self, program: Program, stage: Stage, library: ctypes.CDLL) -> Callable[[Sequence[float]], None]:
        entry, pack = library[f"launch_{stage.name}"], argument_packer(program)
        count_blocks, describe_maps = block_counter(stage, FEW_PROCESSORS), map_describer(stage)

        def run_stage(arguments: Sequence[float]) -> None:
            if stage.shared_bytes > self.target.shared_bytes:
                raise KernelFault(f"{stage.name} asks {self.target} for {stage.shared_bytes} shared bytes")
            blocks, counts = count_blocks(arguments), (ctypes.c_uint64 * 2)()
            maps = [_encoded(tensor_map) for tensor_map in describe_maps(arguments)] if blocks else []
            slots = pack(*arguments) + struct.pack(f"{len(maps)}Q", *(words.buffer_info()[0] for words in maps))
            geometry, watched = (blocks, stage.threads, stage.shared_bytes), counts if self.target.is_hopper else None
            if fault := _runtime().simt_launch(entry, slots, *geometry, self.order, watched):
                raise KernelFault(f"{stage.name}: {fault.decode()}")
            self.shared_accesses[stage.name] += counts[0]
            self.bank_conflicts[stage.name] += counts[1]

        return run_stage

    def load(self, program: Program) -> Runner:
        runtime = _runtime()
        library = cxx.load_library(program.binary)
        stages = [self._stage_runner(program, stage, library) for stage in program.stages]

        def launch(tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
            with _lock:
                try:
                    memory = _GuardedMemory(program, guard_start=self.order % 2 == 1)
                    arguments = [*(memory.address(tensor, i) for i, tensor in enumerate(tensors)), *scalars]
                    for run_stage in stages:
                        run_stage(arguments)
                    for copy in memory.copies:
                        copy.write_back()
                finally:
                    runtime.simt_free_all()

        return launch
