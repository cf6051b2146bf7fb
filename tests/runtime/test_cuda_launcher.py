"""The CUDA launcher, with the real cuda-bindings and real cubins, against a stand-in driver.

The stand-in replaces the driver for a whole process, so each scenario runs in one child that they all share.
"""

import ctypes
import dataclasses
import functools
import multiprocessing
import pickle
import re
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.bindings import driver as api

from _hpex_kernels.kernel import Target
from _hpex_kernels.multi_tensor.schedule import MULTI_TENSOR, problem_for
from _hpex_kernels.probes.schedule import ECHO, Problem
from helpers import recorded, run_python
from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._runtime import compiler, cuda, events, nvrtc, plans, verdicts
from hpex_hidet._runtime.device import Table
from hpex_hidet._runtime.program import CompileError
from hpex_hidet.functional import rms_norm as rms_norm_of
from hpex_hidet.functional import scaled_dot_product_attention
from hpex_hidet.optimizers import FusedSGD
from stand_in_driver import StandInDriver, current_device, host_tensors_on, made_current, parameter_sizes

SCENARIOS = {}
LAUNCH_FAILED, NO_DEVICE = 719, 100
NO_TENSORS = [None] * 4


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def float_bits(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


def program_for(driver, gpu, kernel=ECHO, problem=Problem()):  # noqa: B008
    program = compiler.compiled(events.Build(kernel, problem, plans.choose(kernel, problem, gpu), gpu.target))
    driver.declare(program)
    return program


def open_gpu(index=0, stream=lambda index: 0, arch="sm_90"):
    with mock.patch.dict("os.environ", HPEX_HIDET_ARCH=arch):
        return cuda.Gpu(index, stream)


@scenario
def a_device_is_described_by_its_attributes(driver):
    assert (open_gpu(0).target, open_gpu(0).processors()) == (Target("cuda", "sm_90", 227 << 10), 132)
    assert (open_gpu(1).target, open_gpu(1).processors()) == (Target("cuda", "sm_86", 99 << 10), 82)
    assert open_gpu(1).name == "Stand-in 1 (sm_86)"
    assert cuda.driver_version() == "13.0"


@scenario
def a_users_kernel_reports_through_mapped_memory_and_nothing_waits(driver):
    from hpex_hidet import script

    @script.kernel
    def gather(x, places, out):
        for i in script.parallel(len(out)):
            out[i] = x[places[i]]

    arguments = torch.ones(4), torch.zeros(4, dtype=torch.int64), torch.ones(4)
    with host_tensors_on(driver, open_gpu()) as programs:
        gather(*arguments)
        assert driver.calls("allocate") == [["3"]]  # portable and mapped
        gather(*arguments)
        record = (ctypes.c_int64 * 8).from_address(driver.launches()[0].arguments[3])
        site = re.search(r"in_bounds\(fault, (\d+)", programs[0].source)[1]
        record[:4] = 1, int(site), 9, 4
        ctypes.c_int64.from_address(record[7]).value = 1
        with pytest.raises(script.KernelError, match="index 9 is out of bounds for axis 0 of x"):
            gather(*arguments)
        gather(*arguments)
    assert len(driver.launches()) == 1


@scenario
def each_cuda_index_gets_its_own_device_and_an_old_one_none(driver):
    first, second, old = (plans.device_for(torch.device("cuda", index)) for index in range(3))
    assert (first.target.arch, second.target.arch) == ("sm_90a", "sm_86")
    assert old == "the GPU is sm_75, older than sm_80"


@scenario
def a_gpu_that_nvrtc_does_not_know_gets_an_older_ones_cubins_or_none(driver):
    later, unknown = (plans.device_for(torch.device("cuda", index)) for index in (3, 4))
    assert later.target.arch in ("sm_120", "sm_121")
    assert unknown == f"{nvrtc.version()} cannot compile for this GPU, an sm_190"


@scenario
def an_nvrtc_that_is_newer_than_the_driver_is_named(driver):
    driver.library.set_release(12080)
    try:
        assert open_gpu().obstacle.startswith(f"{nvrtc.version()} is newer than the driver's CUDA 12.8")
    finally:
        driver.library.set_release(13000)


@scenario
def a_check_has_a_stream_and_a_capture_mode_of_its_own(driver):
    """This driver runs nothing, so every schedule fails."""
    gpu, x = open_gpu(1), torch.randn(5, 64)
    load = gpu.load

    def declare_and_load(self, program):
        driver.declare(program)
        return load.__func__(self, program)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(verdicts, "folder", lambda: Path(folder)),
        mock.patch.object(cuda.Gpu, "load", declare_and_load),
        mock.patch.object(plans, "_open", lambda place: gpu),
        mock.patch.dict("os.environ", HPEX_HIDET_STRICT="0"),
        plans.override(),
        pytest.warns(UserWarning, match="as the kernel rms_norm disagrees with its reference"),
    ):
        mode = driver.library.current_capture_mode()
        torch.testing.assert_close(rms_norm_of(x, (64,)), torch.rms_norm(x, (64,)))
    assert driver.calls("stream") == [[str(int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))]]
    assert driver.library.current_capture_mode() == mode


@scenario
def a_narrowed_gpu_has_small_grids_in_another_process_too(driver):
    gpu = pickle.loads(pickle.dumps(open_gpu().narrowed()))
    assert (gpu.processors(), gpu.target.arch, open_gpu().processors()) == (4, "sm_90", 132)
    assert (gpu.is_exclusive, open_gpu(1).is_exclusive) == (False, True)


@scenario
def arguments_arrive_with_their_values_and_sizes(driver):
    gpu, tensors = open_gpu(), [torch.zeros(4), None, torch.zeros(9)[1:], torch.zeros(1)]
    program = program_for(driver, gpu)
    assert gpu.parameter_sizes(program) == [[8, 8, 8, 8, 4, 8]]
    launch = gpu.load(program)
    cases = [(-2.75, 2**40 + 3), (float("inf"), -1), (3, True)]
    for scalars in cases:
        launch(tensors, scalars)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    expected = [[*addresses, float_bits(real), integer % 2**64] for real, integer in cases]
    assert [seen.arguments for seen in driver.launches()] == expected


@scenario
def shared_memory_above_48_kib_is_asked_for(driver):
    for index, size in enumerate([200 << 10, 99 << 10]):
        gpu = open_gpu(index)
        gpu.load(program_for(driver, gpu))(NO_TENSORS, (0.0, 0))
        assert [seen[1:5] for seen in driver.launches()] == [(index, 1, 32, size)]


@scenario
def only_a_hopper_is_sm_90a_and_it_can_opt_out(driver):
    for arch in ("", "sm_90a"):
        assert [open_gpu(index, arch=arch).name for index in range(2)] == ["Stand-in 0 (sm_90a)", "Stand-in 1 (sm_86)"]
    assert open_gpu(arch="sm_90").name == "Stand-in 0 (sm_90)"


@scenario
def tensor_maps_are_encoded_and_passed_by_value(driver):
    q, k, v = (torch.zeros(3, 700, heads, 128, dtype=torch.bfloat16).transpose(1, 2) for heads in (16, 4, 4))
    with host_tensors_on(driver, open_gpu(arch="")) as programs:
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    (seen,), (program,) = driver.launches(), programs
    assert (seen.blocks, seen.threads) == (132, 384)
    assert parameter_sizes(program.binary, seen.name)[-5:] == [4, 128, 128, 128, 128]
    maps = torch.tensor(seen.arguments[-64:]).view(4, 4, 4).tolist()
    assert [fields[0][0] for fields in maps] == [tensor.data_ptr() for tensor in (q, k, v, out)]
    uint16, swizzle_128 = 1, 3
    assert maps[1] == [
        [k.data_ptr(), uint16, swizzle_128, 0],
        [128, 700, 4, 3],
        [0, 1024, 256, 716800],
        [64, 128, 1, 1],
    ]


@scenario
def every_op_passes_what_its_cubin_declares(driver):
    for cases in ALL_CASES.values():
        if cases.reads_back:  # this driver runs nothing
            continue
        sample = cases.simplest
        with host_tensors_on(driver, open_gpu()) as programs:
            sample.function(*sample.arguments(Inputs("cpu")))
        stages = {stage.name: (program, stage) for program in programs for stage in program.stages}
        launches = driver.launches()
        assert launches, cases.name
        for seen in launches:
            program, stage = stages[seen.name]
            sizes = {"pointer": 8, "int64": 8, "float32": 4, "table": 8 * program.table_words}
            assert parameter_sizes(program.binary, stage.name) == [
                sizes[program.parameters[i]] for i in stage.arguments
            ]
            assert (seen.threads, seen.shared_bytes) == (stage.threads, stage.shared_bytes)


@scenario
def tables_go_by_value_within_the_limits_on_parameters(driver):
    for count, limit, rows in ((100, 4096, [97, 3]), (900, 32764, [814, 86])):
        params = [torch.zeros(1 + number % 3) for number in range(count)]
        for param in params:
            param.grad = torch.zeros_like(param)
        with host_tensors_on(driver, open_gpu()) as programs:
            FusedSGD(params, lr=0.5).step()
        (program,), launches = programs, driver.launches()
        assert sum(parameter_sizes(program.binary, launches[0].name)) <= limit
        assert [seen.blocks for seen in launches] == rows
        last, table = params[rows[0] :], launches[1].arguments[: program.table_words]
        integers = [*range(rows[1]), *map(len, last), *range(rows[0], count)]
        addresses = [tensor.data_ptr() for tensor in (*last, *(param.grad for param in last))]
        assert table == integers + addresses + [0] * (len(table) - 5 * rows[1])
        assert launches[1].arguments[len(table) :] == [0] * 5 + [rows[1], rows[1], 0, 0, float_bits(0.5), 0]


@scenario
def an_oversized_table_is_refused(driver):
    gpu = open_gpu()
    program = program_for(driver, gpu, MULTI_TENSOR, problem_for("sgd", ("float32",) * 2, 1, gpu.target))
    with pytest.raises(ValueError, match="the table may have 488 words, got 489"):
        gpu.load(program)([Table([0] * 489, []), *[None] * 5], (1, 1, 0, 0, 0.0, 0.0))
    assert not driver.launches()


@scenario
def stages_run_in_order_each_with_its_own_arguments(driver):
    x, gamma = torch.ones(5, 576, dtype=torch.bfloat16), torch.ones(576, dtype=torch.bfloat16)
    with host_tensors_on(driver, open_gpu()), recorded(events.Launched) as launched:
        _, dgamma = torch.ops.hpex_hidet.rms_norm_backward(x, x, gamma, rms_norm.EPS)
    rows, sums = driver.launches()
    workers = -(-5 // launched[0].build.schedule.rows)
    assert ("backward" in rows.name, rows.blocks, rows.arguments[-1]) == (True, workers, float_bits(rms_norm.EPS))
    partials = rows.arguments[6]
    assert (sums.blocks, sums.arguments) == (576 // 32, [dgamma.data_ptr(), partials, 0, workers])


@scenario
def an_empty_grid_is_skipped_and_an_oversized_one_refused(driver):
    gpu = open_gpu()
    program = program_for(driver, gpu)
    sized_by_argument = dataclasses.replace(program.stages[0], blocks="a[5]")
    launch = gpu.load(dataclasses.replace(program, stages=[sized_by_argument, *program.stages]))
    launch(NO_TENSORS, (0.0, 0))
    launch(NO_TENSORS, (0.0, 2**31 - 1))
    with pytest.raises(ValueError, match="too large"):
        launch(NO_TENSORS, (0.0, 2**31))
    assert [seen.blocks for seen in driver.launches()] == [1, 2**31 - 1, 1]


@scenario
def torchs_stream_for_the_device_is_read_at_every_launch(driver):
    gpu, streams = cuda.Gpu(1), [0, 0x7F12_3456_7890, 0]
    launch = gpu.load(program_for(driver, gpu))
    with mock.patch("torch._C._cuda_getCurrentRawStream", side_effect=streams, create=True) as read:
        for _ in streams:
            launch(NO_TENSORS, (0.0, 0))
    assert [seen.stream for seen in driver.launches()] == streams
    assert read.call_args_list == [mock.call(1)] * 3


@scenario
def a_thread_with_no_context_borrows_one(driver):
    def load_and_launch():
        gpu = open_gpu(1)
        gpu.load(program_for(driver, gpu))(NO_TENSORS, (0.0, 0))
        return current_device()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(load_and_launch).result() is None
    assert [seen.device for seen in driver.launches()] == [1]


@scenario
def a_launch_goes_to_its_own_device_and_leaves_the_current_one(driver):
    with made_current(0):
        gpu = open_gpu(1)
        gpu.load(program_for(driver, gpu))(NO_TENSORS, (0.0, 0))
        assert current_device() == 0
    assert [seen.device for seen in driver.launches()] == [1]


@scenario
def the_current_context_is_not_pushed_again(driver):
    gpu = open_gpu()
    with made_current(0):
        gpu.load(program_for(driver, gpu))(NO_TENSORS, (0.0, 0))
    assert driver.calls("push") == [["0"]]


@scenario
def a_program_is_loaded_once_on_each_device(driver):
    gpus = [open_gpu(0), open_gpu(1)]
    for gpu in gpus * 2:
        program_for(driver, gpu)
        with plans.override():
            plans.plan(ECHO, Problem(), gpu).start(NO_TENSORS, (0.0, 0))
    assert driver.calls("load") == [["0"], ["1"]]


@scenario
def a_load_restores_the_capture_mode_and_context_even_if_it_fails(driver):
    gpu, modes = open_gpu(), api.CUstreamCaptureMode
    program = program_for(driver, gpu)
    stage = program.stages[0]
    broken = {
        "cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE": {"binary": b"not a cubin"},
        "cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND": {"stages": [dataclasses.replace(stage, name="none")]},
        "cuFuncSetAttribute failed": {"stages": [dataclasses.replace(stage, shared_bytes=1 << 20)]},
    }
    api.cuThreadExchangeStreamCaptureMode(modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    gpu.load(program)
    for message, change in broken.items():
        with pytest.raises(cuda.DriverError, match=message):
            gpu.load(dataclasses.replace(program, **change))
    assert (driver.library.current_capture_mode(), current_device()) == (
        modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        None,
    )


@scenario
def a_failed_launch_raises_and_the_next_one_works(driver):
    gpu = open_gpu()
    launch = gpu.load(program_for(driver, gpu))
    driver.library.fail_once(b"cuLaunchKernel", LAUNCH_FAILED)
    with pytest.raises(
        cuda.DriverError, match=r"cuLaunchKernel failed with CUDA_ERROR_LAUNCH_FAILED for hpex_hidet's \w*echo"
    ):
        launch(NO_TENSORS, (0.0, 1))
    assert current_device() is None
    launch(NO_TENSORS, (0.0, 2))
    assert [seen.arguments[-1] for seen in driver.launches()] == [2]


@scenario
def a_missing_device_is_named(driver):
    with pytest.raises(cuda.DriverError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
        open_gpu(5)
    driver.library.fail_once(b"cuInit", NO_DEVICE)
    with pytest.raises(cuda.DriverError, match="cuInit failed with CUDA_ERROR_NO_DEVICE"):
        open_gpu(0)


@scenario
def threads_do_not_mix_their_arguments(driver):
    gpu = open_gpu()
    launch = gpu.load(program_for(driver, gpu))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: launch(NO_TENSORS, (i / 2, i)), range(400)))
    assert sorted(seen.arguments[-2:] for seen in driver.launches()) == [[float_bits(i / 2), i] for i in range(400)]


the_driver = functools.cache(StandInDriver)


def play(name):
    the_driver().launches()  # empties the log
    try:
        SCENARIOS[name](the_driver())
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from None


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch may load the real driver first")
@pytest.mark.parametrize("name", SCENARIOS)
def test_against_a_stand_in_driver(name, child):
    child.submit(play, name).result(timeout=600)


def test_without_nvrtc_the_error_says_what_to_install():
    code = """
        from unittest import mock
        import cuda.pathfinder
        from hpex_hidet._runtime import nvrtc

        missing = cuda.pathfinder.DynamicLibNotFoundError("libnvrtc.so.13")
        with mock.patch("cuda.pathfinder.load_nvidia_dynamic_lib", side_effect=missing):
            nvrtc.compile_source("", [])
    """
    last_line = run_python(code, check=False).stderr.splitlines()[-1]
    assert "CompileError: Cannot load NVRTC" in last_line
    assert "pip install nvidia-cuda-nvrtc" in last_line


def test_a_compile_error_carries_nvrtcs_log():
    with pytest.raises(CompileError, match=r"(?s)NVRTC_ERROR_COMPILATION.*undeclared_name"):
        nvrtc.compile_source("__global__ void kernel() { undeclared_name(); }", ["--gpu-architecture=sm_90"])
