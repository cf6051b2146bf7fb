"""Where `tune` and `cache build` get their calls from: a program, a recording, an op's benchmarks or shape flags."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases import ALL_CASES
from hpex_hidet._cases.case import Benchmark, Inputs, differentiable_part
from hpex_hidet._cli import run
from hpex_hidet._cli.common import device_with_kernels, progress
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._ops.rope import rotate_op
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.results import UnreadableFile
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW
from hpex_hidet.tuning import _recordings, _spool
from hpex_hidet.tuning._recorder import Job, Recorder, Wanted


def of_program(words: list[str], wanted: Wanted, save_to: Path | None) -> tuple[list[Job], bool]:
    """Also says whether the program went well. Either way, its calls until then count."""
    command = run.command_for(None, words)
    if save_to and (save_to.is_dir() or not save_to.parent.is_dir()):
        raise UsageError(f"cannot write {save_to}: it must be a file in a folder that exists")
    try:
        jobs, status = _spool.record(command, {"PATH": run.search_path()}, wanted)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
    if status != 0:
        ending = "was interrupted" if status is None else f"ended with status {status}"
        print(f"hpex-hidet: the program {ending}; going on with the calls that it made", file=sys.stderr)
    if save_to and jobs:
        _recordings.save(save_to, jobs)
    return jobs, not status


def of_recording(file: Path, wanted: Wanted) -> list[Job]:
    try:
        return _recordings.load(file, device_with_kernels(), wanted)
    except UnreadableFile as cause:
        raise UsageError(f"the recording {file} {cause}") from None


def _jobs_of(calls: Sequence[Callable[[], object]], wanted: Wanted, launches: bool = False) -> list[Job]:
    recorder = Recorder(wanted)

    def note(*call: Any) -> None:
        recorder.note(*call)

    # Unless an op reads what its kernel found, nothing needs to be compiled or launched yet.
    idle = plans.override(loader=lambda build, device: lambda tensors, scalars: None)
    with nullcontext() if launches else idle, plans.record(note):
        for call in progress(calls, "recording"):
            call()
    return recorder.jobs


def _both_passes(function: Callable[..., Any], arguments: Sequence[Any], gradients: Sequence[int]) -> None:
    for position in gradients:
        arguments[position].requires_grad_()
    result = function(*arguments)
    if gradients:
        output = differentiable_part(result)
        output.backward(torch.empty_like(output))


def of_benchmarks(ops: Sequence[str], wanted: Wanted) -> list[Job]:
    place = device_with_kernels()

    def call_for(benchmark: Benchmark) -> Callable[[], object]:
        sample = benchmark.sample
        if benchmark.in_place:
            return lambda: sample.function(*sample.arguments(Inputs(place))).step()
        return lambda: _both_passes(sample.function, sample.arguments(Inputs(place)), sample.gradients)

    calls = [call_for(benchmark) for op in ops for benchmark in ALL_CASES[op].benchmarks(place)]
    return _jobs_of(calls, wanted, launches=any(ALL_CASES[op].reads_back for op in ops))


def shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.lower().strip("[](), "))
    if not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes from 1 to {2**31 - 1}, such as 8,512,576; got {text!r}")
    return tuple(map(int, sizes))


def _call_with_shape(op: str, sizes: tuple[int, ...], flags: argparse.Namespace) -> None:
    place = device_with_kernels()

    def new(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=getattr(torch, flags.dtype or "bfloat16"), device=place)

    if op in ("rope", "attention", "attention_training") and len(sizes) != 4:
        raise ValueError("it takes batch, heads, tokens and channels")
    x = new(*sizes)
    if op == "rms_norm":
        _both_passes(lambda x, weight: functional.rms_norm(x, sizes[-1:], weight, 1e-6), (x, new(sizes[-1])), (0, 1))
    elif op == "softmax":
        _both_passes(lambda x: functional.softmax(x, -1), (x,), (0,))
    elif op == "rope":
        _both_passes(rotate_op, (x, new(*sizes[2:]), new(*sizes[2:]), None, "halves", False, x.dtype), (0,))
    elif op == "optimizers":
        x.requires_grad_().grad = new(*sizes)
        FusedClipNorm([x], 1.0).clip_norm([x])
        FusedAdamW([x]).step()
    elif op in ("attention", "attention_training"):
        k, v = (new(sizes[0], flags.kv_heads or sizes[1], flags.keys or sizes[2], sizes[3]) for _ in "kv")
        _both_passes(
            partial(functional.scaled_dot_product_attention, is_causal=flags.causal, enable_gqa=True),
            (x, k, v),
            (0, 1, 2) if op == "attention_training" else (),
        )
    else:
        raise ValueError("one shape does not describe its calls; record those of a program instead")


def of_shapes(ops: Sequence[str], flags: argparse.Namespace, wanted: Wanted) -> list[Job]:
    def call_for(op: str, sizes: tuple[int, ...]) -> Callable[[], None]:
        def call() -> None:
            try:
                _call_with_shape(op, sizes, flags)
            except (ValueError, RuntimeError) as error:
                raise UsageError(f"{op} cannot take --shape {','.join(map(str, sizes))}: {error}") from None

        return call

    return _jobs_of([call_for(op, sizes) for op in ops for sizes in flags.shape], wanted)
