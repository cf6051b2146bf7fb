"""Launches CUDA kernels through the driver API, on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import nvrtc, settings
from hpex_hidet._runtime.device import FEW_PROCESSORS, DriverError, Memory, Runner, Table, block_counter
from hpex_hidet._runtime.program import CompileError, Program, Stage
from hpex_hidet._runtime.tensor_map import TensorMap, map_describer

_C_TYPES = {"pointer": ctypes.c_void_p, "int64": ctypes.c_int64, "float32": ctypes.c_float, "table": None}
_MAP_BYTES = 128
_OLDEST_GENERATION = 80
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _driver_release() -> tuple[int, int]:
    major, rest = divmod(_call(driver.cuDriverGetVersion), 1000)
    return major, rest // 10


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    return "{}.{}".format(*_driver_release())


def _obstacle(generation: int) -> str | None:
    """Why a GPU cannot run our kernels."""
    if generation < _OLDEST_GENERATION:
        return f"the GPU is sm_{generation}, older than sm_{_OLDEST_GENERATION}"
    try:
        compiler = nvrtc.version()
    except CompileError as error:
        return f"there is no compiler ({error})"
    if nvrtc.release()[0] > _driver_release()[0]:
        remedy = "update the driver, or install a build of torch for its CUDA"
        return f"{compiler} is newer than the driver's CUDA {driver_version()} ({remedy})"
    if not nvrtc.generation_for(generation):
        return f"{compiler} cannot compile for this GPU, an sm_{generation}"
    return None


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


@contextmanager
def _synchronizing_allowed() -> Iterator[None]:
    """A user may have asked torch to report each wait for the device, and that holds for every thread."""
    if mode := torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _whatever_is_captured() -> Iterator[None]:
    """A first call may come during a graph capture, whose default mode refuses to load or to allocate."""
    previous_mode = _call(driver.cuThreadExchangeStreamCaptureMode, _RELAXED)
    try:
        yield
    finally:
        _call(driver.cuThreadExchangeStreamCaptureMode, previous_mode)


class Gpu:
    """One CUDA device. `stream` gives the handle to launch on, and is asked at every launch."""

    is_hardware = True

    def __init__(self, index: int, stream: Callable[[int], int] = _torch_stream) -> None:
        _call(driver.cuInit, 0)
        self.index, self._stream, self._handle = index, stream, _call(driver.cuDeviceGet, index)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._handle)
        self._processors = self._attribute("MULTIPROCESSOR_COUNT")
        generation = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.obstacle = _obstacle(generation)
        arch = f"sm_{generation if self.obstacle else nvrtc.generation_for(generation)}"
        if generation == 90 and settings.chosen_arch() in (None, "sm_90a"):
            arch += "a"
        self.target = Target("cuda", arch, self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.driver = f"CUDA {driver_version()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Gpu, (self.index,), {"_processors": self._processors, "target": self.target}

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._handle))

    @functools.cached_property
    def name(self) -> str:
        model = _call(driver.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode().strip()
        return f"{model} ({self.target.arch})"

    def processors(self) -> int:
        return self._processors

    @property
    def is_exclusive(self) -> bool:
        """Whether no second process may use it."""
        return self._attribute("COMPUTE_MODE") != driver.CUcomputemode.CU_COMPUTEMODE_DEFAULT

    def narrowed(self) -> "Gpu":
        narrow = object.__new__(type(self))
        vars(narrow).update(vars(self), _processors=FEW_PROCESSORS)
        return narrow

    @functools.cached_property
    def _own_stream(self) -> Any:
        """Not one of torch's, which it hands out in turn: that could be the very stream that is being captured."""
        return self._in_context(
            functools.partial(_call, driver.cuStreamCreate), driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        )

    @contextmanager
    def aside(self, place: torch.device) -> Iterator[None]:
        """The thread keeps its new stream and capture mode, in which another thread's capture forbids it nothing."""
        self._in_context(functools.partial(_call, driver.cuThreadExchangeStreamCaptureMode), _RELAXED)
        if place.type != "cuda":
            yield
            return
        torch._C._cuda_setDevice(self.index)  # Gaudi mode replaces the public functions
        stream = torch.cuda.ExternalStream(int(self._own_stream), self.index)
        torch._C._cuda_setStream(stream_id=stream.stream_id, device_index=self.index, device_type=stream.device_type)
        with _synchronizing_allowed():
            yield

    def synchronize(self) -> None:
        self._in_context(functools.partial(_call, driver.cuStreamSynchronize), self._own_stream)

    def host_memory(self, size: int) -> int:
        """With unified addressing, which every GPU that we serve has, both sides use one address."""
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP

        def allocate(size: int) -> int:
            with _whatever_is_captured():
                return int(_call(driver.cuMemHostAlloc, size, flags))

        return int(self._in_context(allocate, size))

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
        with _whatever_is_captured():
            module = _call(driver.cuModuleLoadData, program.binary)
            return [self._load_function(module, stage) for stage in program.stages]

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
                if status := driver.cuLaunchKernel(function, *geometry, stream, (tuple(values), types), 0)[0]:
                    raise DriverError(f"cuLaunchKernel failed with {status.name} for hpex_hidet's {stage.name}")

        return launch_stage

    def load(self, program: Program) -> Runner:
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
