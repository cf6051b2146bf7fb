"""Python's side of stand_in_driver.cpp. Loading it takes the name libcuda.so.1 for the rest of the process."""

import contextlib
import ctypes
import struct
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from cuda.bindings import driver as api

from hpex_hidet._runtime import cxx, plans

# Records of a cubin's `.nv.info.<kernel>` section. The format is undocumented.
_SIZED, _PARAMETER, _PARAMETER_OF_LONG_LIST = 4, 0x17, 0x45


class Launch(NamedTuple):
    name: str
    device: int
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    arguments: list[int]
    """The bits of each, and of each word of a table."""


def _sections(elf):
    (table,), (entry_size, count, names_index) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<3H", elf, 58)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_size) for i in range(count)]
    names = elf[headers[names_index][1] :]
    return {names[name:].partition(b"\0")[0].decode(): elf[start : start + size] for name, start, size in headers}


def parameter_sizes(cubin, kernel):
    """The bytes of each parameter, as the compiler laid them out."""
    records, sizes = _sections(cubin)[f".nv.info.{kernel}"], {}
    while records:
        form, attribute, length = struct.unpack_from("<BBH", records)
        if attribute == _PARAMETER:
            ordinal, flags = struct.unpack_from("<4xH2xI", records, 4)
            sizes[ordinal] = flags >> 18
        elif attribute == _PARAMETER_OF_LONG_LIST:
            ordinal, size = struct.unpack_from("<4xH2xH", records, 4)
            sizes[ordinal] = size
        records = records[4 + (length if form == _SIZED else 0) :]
    return [sizes[ordinal] for ordinal in range(len(sizes))]


class StandInDriver:
    def __init__(self):
        source = Path(__file__).with_suffix(".cpp").read_text()
        self.library = cxx.load_library(cxx.compile_library(source, ["-Wl,-soname,libcuda.so.1"])[0])
        self.library.take_log.restype = ctypes.c_char_p

    def declare(self, program):
        """Tells the driver what a real one would read from the cubin."""
        for stage in program.stages:
            sizes = parameter_sizes(program.binary, stage.name)
            self.library.declare(stage.name.encode(), len(sizes), (ctypes.c_int * len(sizes))(*sizes))

    def calls(self, kind):
        """The calls of one kind since the log was last read, each as its words."""
        lines = [line.split() for line in self.library.take_log().decode().splitlines()]
        return [words[1:] for words in lines if words[0] == kind]

    def launches(self):
        numbered = [(name, [int(word) for word in words]) for name, *words in self.calls("launch")]
        return [Launch(name, *numbers[:5], numbers[5:]) for name, numbers in numbered]


def current_device():
    context = int(api.cuCtxGetCurrent()[1])
    return context - 0x1000 if context else None


@contextlib.contextmanager
def made_current(index):
    api.cuCtxPushCurrent(api.cuDevicePrimaryCtxRetain(index)[1])
    try:
        yield
    finally:
        api.cuCtxPopCurrent()


@contextlib.contextmanager
def host_tensors_on(driver, gpu):
    """Sends the ops' launches to the stand-in, which never reads the memory. Gives the programs that are loaded."""
    programs, load = [], gpu.load

    def declare_and_load(program):
        driver.declare(program)
        programs.append(program)
        return load(program)

    with mock.patch.object(gpu, "load", declare_and_load), plans.override(host=gpu):
        yield programs
