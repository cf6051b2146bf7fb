"""Launches a kernel that echoes its arguments, in each of the ways that a program might. Each needs a new process."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.probes.schedule import ECHO, Problem
from hpex_hidet import tuning
from hpex_hidet._runtime import compiler, plans
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.isolation import Finding

_INTEGER, _REAL = 2**40 + 3, -2.75
_PARAMETER_BYTES = {"pointer": 8, "int64": 8, "float32": 4}
_BUSY_CYCLES = 400_000_000


def served(place: torch.device) -> Device:
    device = plans.device_for(place)
    if isinstance(device, str):
        raise RuntimeError(device)
    return device


class _Echo:
    """Allocates now, and neither loads nor launches until it is called."""

    def __init__(self, place: torch.device) -> None:
        self.source, self.integers = torch.full((1,), 7, device=place), torch.full((3,), -1, device=place)
        self.reals = torch.zeros(1, device=place)

    def plan(self) -> plans.Plan[Any]:
        return plans.plan(ECHO, Problem(), served(self.source.device))

    def __call__(self) -> None:
        self.plan().launch(
            source=self.source, null=None, integers=self.integers, reals=self.reals, real=_REAL, integer=_INTEGER
        )

    def finding(self, source: int = 7) -> Finding:
        echoed, sent = [*self.integers.tolist(), self.reals.item()], [source, 0, _INTEGER, _REAL]
        if echoed != sent:
            return Finding("failed", f"sent {sent}, got {echoed}")
        return Finding("passed", f"with {self.plan().schedule.shared_bytes >> 10} KiB of dynamic shared memory")


def plainly(place: torch.device) -> Finding:
    echo = _Echo(place)
    echo()
    return echo.finding()


def write_past_the_end(place: torch.device) -> None:
    """For a sanitizer to find. The 16 bytes stay within the padding of any allocator's smallest block."""
    echo = _Echo(place)
    echo.integers = torch.zeros(1, dtype=torch.int64, device=place)
    echo()


def from_a_new_thread(place: torch.device) -> Finding:
    echo = _Echo(place)
    with ThreadPoolExecutor() as pool:
        pool.submit(echo).result()
    return echo.finding()


def first_in_a_backward_pass(place: torch.device) -> Finding:
    echo = _Echo(place)

    class EchoInBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            echo()
            return grad

    EchoInBackward.apply(torch.ones((), device=place, requires_grad=True)).backward()
    return echo.finding()


def parameter_table(place: torch.device) -> Finding:
    from hpex_hidet._runtime.cuda import gpu

    program = compiler.compiled(_Echo(place).plan().build)
    ours, (drivers,) = (
        [_PARAMETER_BYTES[kind] for kind in program.parameters],
        gpu(place.index).parameter_sizes(program),
    )
    return Finding("passed" if ours == drivers else "failed", f"we pass {ours} bytes, and the driver expects {drivers}")


def on_a_side_stream(place: torch.device) -> Finding:
    """A launch on any other stream would overtake the write of its input."""
    echo = _Echo(place)
    echo()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_BUSY_CYCLES)
        echo.source.fill_(8)
        echo()
    torch.cuda.synchronize()
    return echo.finding(source=8)


def first_loaded_in_a_capture(mode: str, place: torch.device) -> Finding:
    echo, graph = _Echo(place), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        echo()
    echo.source.fill_(9)
    graph.replay()
    return echo.finding(source=9)


def on_a_second_gpu(place: torch.device) -> Finding:
    if torch.cuda.device_count() < 2:
        return Finding("skipped", "there is one GPU")
    echo = _Echo(torch.device("cuda", (place.index + 1) % torch.cuda.device_count()))
    echo()
    if torch.cuda.current_device() != place.index:
        return Finding("failed", "the launch changed the current device")
    return echo.finding()


def timed_on_a_second_gpu(place: torch.device) -> Finding:
    """Events on the wrong GPU would see none of the work."""
    if torch.cuda.device_count() < 2:
        return Finding("skipped", "there is one GPU")
    gpus = place, torch.device("cuda", (place.index + 1) % torch.cuda.device_count())
    cases = {gpu: (torch.ones(1 << 26, device=gpu),) for gpu in gpus}
    here, there = (row["exp"] for row in tuning.benchmark({"exp": torch.exp}, cases, seconds=0.1).seconds.values())
    detail = f"{here * 1e6:.0f} µs on the current GPU, {there * 1e6:.0f} µs on the other"
    return Finding("passed" if there > here / 10 else "failed", detail)
