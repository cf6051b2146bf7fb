"""Launches CUDA kernels through the driver API, on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import settings
from hpex_hidet._runtime.device import Launch, Memory, Table, block_counter
from hpex_hidet._runtime.program import Program, Stage
from hpex_hidet._runtime.tensor_map import TensorMap, map_describer

_C_TYPES = {"pointer": ctypes.c_void_p, "int64": ctypes.c_int64, "float32": ctypes.c_float, "table": None}
_MAP_BYTES = 128


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(_call(driver.cuDriverGetVersion), 1000)
    return f"{major}.{rest // 10}"


@functools.cache
def _table_type(words: int) -> type[ctypes.Structure]:
    return type("Table", (ctypes.Structure,), {"_fields_": [("words", ctypes.c_int64 * words)]})


def _by_value(table: Table, program: Program) -> ctypes.Structure:
    table.check_fits(program)
    value = _table_type(program.table_words)()
    ctypes.memmove(ctypes.addressof(value), table.data_ptr(), 8 * len(table.words))
    return value


@functools.cache
def _map_encoder() -> Any:
    """The bindings' own would hand the driver a map that is not aligned."""
    pointer, number = ctypes.c_void_p, ctypes.c_uint
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, pointer, number, number, *[pointer] * 5, *[number] * 4)
    return prototype(("cuTensorMapEncodeTiled", ctypes.CDLL("libcuda.so.1")))


@functools.lru_cache(1024)  # torch's allocator hands a training step the same addresses each time
def _encoded(tensor_map: TensorMap) -> ctypes.Structure:
    address, sizes, (item_bytes, *strides), box = tensor_map
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    encoded = _table_type(_MAP_BYTES // 8).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    longs, ints = ctypes.c_uint64 * len(box), ctypes.c_uint32 * len(box)
    axes = longs(*sizes), longs(*strides), ints(*box), ints(*[1] * len(box))
    item = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_bytes}")
    swizzle = getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.pitch}B")
    options = 0, swizzle, driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0  # zeros past the edges
    if status := _map_encoder()(ctypes.addressof(encoded), item, len(box), address, *axes, *options):
        raise DriverError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name} for {tensor_map}")
    return encoded


def _torch_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


class Gpu:
    """One CUDA device. `stream` gives the handle to launch on, and is asked at every launch."""

    def __init__(self, index: int, stream: Callable[[int], int] = _torch_stream) -> None:
        _call(driver.cuInit, 0)
        self.index, self._stream, self._handle = index, stream, _call(driver.cuDeviceGet, index)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._handle)
        self._processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        arch = "sm_{}{}".format(*self.capability)
        if settings.chosen_arch() == f"{arch}a":  # Hopper's own schedules are opt-in
            arch += "a"
        self.target = Target("cuda", arch, self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._handle))

    @functools.cached_property
    def name(self) -> str:
        model = _call(driver.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode().strip()
        return f"{model} ({self.target.arch})"

    def processors(self) -> int:
        return self._processors

    def _in_context(self, action: Callable[[Any], Any], argument: Any) -> Any:
        """The device guard. Another GPU may be current, and autograd's threads may have no context at all."""
        if int(_call(driver.cuCtxGetCurrent)) == int(self._context):
            return action(argument)
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            return action(argument)
        finally:
            _call(driver.cuCtxPopCurrent)

    def _load_functions(self, program: Program) -> list[Any]:
        """The module is never unloaded, since a captured graph may hold its functions."""
        # A first call may come during a graph capture, whose default mode can refuse a load.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous_mode = _call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
        try:
            module = _call(driver.cuModuleLoadData, program.binary)
            return [self._load_function(module, stage) for stage in program.stages]
        finally:
            _call(driver.cuThreadExchangeStreamCaptureMode, previous_mode)

    def _load_function(self, module: Any, stage: Stage) -> Any:
        function = _call(driver.cuModuleGetFunction, module, stage.name.encode())
        if stage.shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, function, limit, stage.shared_bytes)
        return function

    def parameter_sizes(self, program: Program) -> list[list[int]]:
        """For each stage, the bytes that the driver expects of each parameter. For diagnosis: it loads a module."""

        def sizes(function: Any) -> list[int]:
            found: list[int] = []
            while not (answer := driver.cuFuncGetParamInfo(function, len(found)))[0]:  # until it is past the last
                found.append(answer[2])
            return found

        return [self._in_context(sizes, function) for function in self._in_context(self._load_functions, program)]

    def _stage_launcher(self, program: Program, stage: Stage, function: Any) -> Callable[[Sequence[Any], int], None]:
        count_blocks, describe_maps = block_counter(stage, self._processors), map_describer(stage)
        types = *(_C_TYPES[program.parameters[i]] for i in stage.arguments), *[None] * len(stage.tensor_maps)

        def launch_stage(arguments: Sequence[Any], stream: int) -> None:
            if blocks := count_blocks(arguments):
                # The driver places each parameter itself. A packing buffer of ours would race between threads.
                values = [arguments[position] for position in stage.arguments]
                if stage.tensor_maps:
                    values += map(_encoded, describe_maps(arguments))
                geometry = blocks, 1, 1, stage.threads, 1, 1, stage.shared_bytes
                _call(driver.cuLaunchKernel, function, *geometry, stream, (tuple(values), types), 0)

        return launch_stage

    def load(self, program: Program) -> Launch:
        functions = self._in_context(self._load_functions, program)
        stages = [self._stage_launcher(program, *pair) for pair in zip(program.stages, functions, strict=True)]

        def enqueue(arguments: Sequence[Any]) -> None:
            stream = self._stream(self.index)
            for launch_stage in stages:
                launch_stage(arguments, stream)

        def launch(tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
            arguments: list[Any] = [*[0 if t is None else t.data_ptr() for t in tensors], *scalars]
            if isinstance(tensors[0], Table):
                arguments[0] = _by_value(tensors[0], program)
            self._in_context(enqueue, arguments)

        return launch


gpu = functools.cache(Gpu)
