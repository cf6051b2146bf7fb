"""Ways to time a turn, which is one contender's calls in a row. Each returns the seconds that they took in all.

A clock watches the current GPU, unless it is told which ones the calls use.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext

import torch

Call = Callable[[], object]
Clock = Callable[[Sequence[Call]], float]

_HEAD_STARTS = (4_000_000, 16_000_000, 64_000_000, 256_000_000)  # in GPU cycles
_MOST_COPIES = 16


def copies_past_l2(nbytes: float, place: torch.device) -> int:
    """How many copies of a call's tensors it takes for each to have left a GPU's cache before it is used again."""
    if place.type != "cuda":
        return 1
    return min(math.ceil(3 * torch.cuda.get_device_properties(place).L2_cache_size / max(nbytes, 1)), _MOST_COPIES)


def _wait_for(gpus: Collection[torch.device]) -> None:
    if torch.cuda.is_initialized():
        for gpu in gpus or [torch.device("cuda")]:
            torch.cuda.synchronize(gpu)


def host_time(calls: Sequence[Call], gpus: Collection[torch.device] = ()) -> float:
    """Until the last call returns, which on a GPU is before its kernel has run."""
    _wait_for(gpus)
    if len(calls) > 1:
        calls[-1]()  # a short call would otherwise pay for what the last contender left in the caches
    started = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - started


def wall_time(calls: Sequence[Call], gpus: Collection[torch.device] = ()) -> float:
    """Until the devices have finished too."""
    seconds, returned = host_time(calls, gpus), time.perf_counter()
    _wait_for(gpus)
    return seconds + time.perf_counter() - returned


def kernel_time(calls: Sequence[Call], gpu: torch.device | None = None) -> float:
    """The GPU's time alone: it spins while the host queues the whole turn, so it never waits for a launch."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    on_the_gpu = nullcontext() if gpu is None else torch.cuda.device(gpu)  # the calls keep their own current device
    for cycles in _HEAD_STARTS:
        with on_the_gpu:
            torch.cuda._sleep(cycles)
            start.record()
        outputs = [call() for call in calls]  # held, or each would reuse the last one's memory, which is in L2
        with on_the_gpu:
            end.record()
        queued_in_time = not start.query()
        end.synchronize()
        del outputs
        if queued_in_time:  # never so for a call that synchronises, whose waits then count
            break
    return start.elapsed_time(end) / 1000
