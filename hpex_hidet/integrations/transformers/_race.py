"""On a GPU, chooses between our kernel and what the model had, by timing both once for each kind of call."""

import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops._core import fallback
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._runtime import compiler, events, plans, settings, tuned, verdicts
from hpex_hidet._runtime.admission import ContextLost
from hpex_hidet._runtime.device import CudaDevice
from hpex_hidet._runtime.isolation import on_a_new_thread, one_line
from hpex_hidet._runtime.verdicts import Verdict

Contender = Callable[..., Any]

_ROUNDS = 5
_TURN_SECONDS, _MOST_CALLS = 0.002, 8  # calls in a row overlap the host's work with the GPU's, as a model's do
_is_deterministic = torch._C._get_deterministic_algorithms

_warned: set[str] = set()


class Race(NamedTuple):
    """Both contenders take `(context, *tensors)`, where the tensors are those that can have a gradient."""

    name: str
    """Of the op, which is also that of its family of kernels."""
    ours: Contender
    stock: Contender
    kind: Callable[..., Hashable]
    """From the same arguments, what the winner may depend on. It must read the same in every process."""


def rows_kind(x: Tensor) -> str:
    return f"up to {next_power_of_two(x.shape[:-1].numel())} rows of {x.shape[-1] if x.dim() else 1}"


def run(race: Race, context: Any, *tensors: Tensor, trains: bool = False) -> Any:
    """`trains` counts the backward pass in, even now that there is no gradient.

    Checkpointing runs a layer once without and once with, and both runs must drop the same weights.
    """
    first = tensors[0]
    if torch.compiler.is_compiling():  # nothing can be timed, and the compiler has its own ways with the stock code
        return (race.stock if _compiles_stock(first.is_cuda) else race.ours)(context, *tensors)
    if first.is_meta or _is_unopposed(device := fallback.device_for(race.name, first.device)):
        return race.ours(context, *tensors)
    if isinstance(device, str):
        fallback.report(events.FellBack(race.name, device))
        return race.stock(context, *tensors)
    backward = (trains or first.requires_grad) and not first.is_inference()
    kind = race.kind(context, *tensors), first.dtype, autocast_dtype(first), backward
    if not (winner := plans.shortcuts.get(key := (race, device, kind, _is_deterministic()))):
        if not (winner := _winner(race, cast(CudaDevice, device), kind, context, tensors)):
            return race.stock(context, *tensors)
        plans.keep(key, winner)
    return winner(context, *tensors)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _compiles_stock(is_gpu: bool) -> bool:
    return is_gpu and not settings.strict()


def _is_unopposed(device: Any) -> bool:
    """The emulator's time says nothing, and a tool that forces or records our kernels wants to see them."""
    return not isinstance(device, str) and (device.target.is_cpu or plans.is_observed() or not device.is_hardware)


def _winner(race: Race, device: CudaDevice, kind: Any, context: Any, tensors: Sequence[Tensor]) -> Contender | None:
    """None inside a CUDA capture, if this kind of call has not been timed before."""
    if _is_deterministic() or settings.strict():
        return race.ours
    subject = _described(kind)
    versions = torch.__version__, transformers.__version__, compiler.sources_digest(race.name, device.target)
    key = f"race {race.name} {subject} {versions} {tuned.last_change(device)}"
    if not (verdict := verdicts.find(device, key)):
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        ours, stock = _times_of(race, context, tensors, backward=kind[-1])
        is_timed = isinstance(ours, float) and isinstance(stock, float)
        passed = isinstance(stock, str) or (isinstance(ours, float) and ours < stock)
        verdict = Verdict("race", race.name, subject, passed, f"ours {_time_text(ours)}, stock {_time_text(stock)}")
        verdicts.keep(device, key, verdict, lasts=is_timed)
    if not verdict.passed and race.name not in _warned:
        _warned.add(race.name)
        warnings.warn(
            f"hpex_hidet's patch keeps the model's own {race.name} for the calls where that is faster on this GPU "
            f"({verdict.finding}). `hpex-hidet info` lists them.",
            stacklevel=1,
        )
    return race.ours if verdict.passed else race.stock


def _described(kind: Any) -> str:
    own, dtype, autocast, backward = kind
    words = [*own, dtype, autocast and f"autocast to {autocast}", backward and "with backward"]
    return ", ".join(str(word).replace("torch.", "") for word in words if word)


def _time_text(outcome: float | str) -> str:
    return outcome if isinstance(outcome, str) else f"{outcome * 1e6:,.0f} us"


def _pass_of(contender: Contender, context: Any, tensors: Sequence[Tensor], backward: bool) -> None:
    leaves = [tensor.detach().requires_grad_(backward) for tensor in tensors]
    with torch.set_grad_enabled(backward):
        outputs = tree_leaves(contender(context, *leaves))
    if backward:
        torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])


def _turn(call: Callable[[], None], count: int, wait: Callable[[], None]) -> float:
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - started) / count


def _times(calls: Sequence[Callable[[], None]], wait: Callable[[], None]) -> list[float | str]:
    """For each, the seconds of one call, or why it cannot be made."""
    counts: list[int | str] = []
    for call in calls:
        try:
            call()  # it may compile
            counts.append(min(int(_TURN_SECONDS / _turn(call, 1, wait)) + 1, _MOST_CALLS))
        except ContextLost:
            raise
        except Exception as error:  # if it is the caller's mistake, their own call will raise it
            counts.append(f"raised {one_line(error)}")
    if any(isinstance(count, str) for count in counts):
        return [
            count if isinstance(count, str) else _turn(call, 1, wait) for call, count in zip(calls, counts, strict=True)
        ]
    rounds = [[_turn(*pair, wait) for pair in zip(calls, cast(list[int], counts), strict=True)] for _ in range(_ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def _times_of(race: Race, context: Any, tensors: Sequence[Tensor], backward: bool) -> list[float | str]:
    """On a new thread, which has the caller's stream and autocast, but no tape and no checkpointing to confuse."""
    place, dtype = tensors[0].device, autocast_dtype(tensors[0])
    stream = torch.cuda.current_stream(place) if place.type == "cuda" else None
    calls = [partial(_pass_of, contender, context, tensors, backward) for contender in (race.ours, race.stock)]

    def measure() -> list[float | str]:
        with ExitStack() as modes:
            if stream:
                torch._C._cuda_setDevice(place.index)
                modes.enter_context(torch.cuda.StreamContext(stream))
            modes.enter_context(torch.random.fork_rng([place] if stream else []))
            modes.enter_context(torch.autocast(place.type, dtype, enabled=dtype is not None))
            # The caller may be autograd's own thread for this GPU, which is waiting for this one.
            modes.enter_context(torch.autograd.set_multithreading_enabled(False))
            return _times(calls, stream.synchronize if stream else lambda: None)

    return on_a_new_thread(measure)
