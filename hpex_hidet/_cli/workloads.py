"""Where `tune` and `cache build` get their calls from: a program, a recording, an op's benchmarks or shape flags."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from hpex_hidet._cases.case import Benchmark, Cases, Inputs, both_passes
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli import run
from hpex_hidet._cli.common import device_with_kernels, progress
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.results import UnreadableFile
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
    idle = plans.override(loader=plans.load_nothing)
    with nullcontext() if launches else idle, plans.record(note):
        for call in progress(calls, "recording"):
            call()
    return recorder.jobs


def of_benchmarks(ops: Sequence[str], wanted: Wanted) -> list[Job]:
    place = device_with_kernels()

    def call_for(benchmark: Benchmark) -> Callable[[], object]:
        sample = benchmark.sample
        if benchmark.in_place:
            return lambda: sample.function(*sample.arguments(Inputs(place))).step()
        return lambda: both_passes(sample.function, sample.arguments(Inputs(place)), sample.gradients)

    calls = [call_for(benchmark) for op in ops for benchmark in ALL_CASES[op].benchmarks(place)]
    return _jobs_of(calls, wanted, launches=any(ALL_CASES[op].reads_back for op in ops))


def shape(text: str) -> tuple[int, ...]:
    """A comma that may separate thousands, as in 4,096 or 4,100x512, is refused."""
    bare = text.lower().strip("[](), ")
    sizes, separators = re.split(r"\s*[,x]\s*|\s+", bare), {gap.strip() for gap in re.findall(r"[\s,x]+", bare)}
    if len(separators) > 1 or not all(re.fullmatch("[1-9][0-9]*", size) and int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(
            f"expected sizes from 1 to {2**31 - 1}, with no separators of thousands, such as 8,512,576; got {text!r}"
        )
    return tuple(map(int, sizes))


def _call_with_shape(cases: Cases, sizes: tuple[int, ...], given: argparse.Namespace) -> None:
    if not cases.with_shape:
        raise ValueError("one shape does not describe its calls; record those of a program instead")
    x = torch.empty(sizes, dtype=getattr(torch, given.dtype or "bfloat16"), device=device_with_kernels())
    cases.with_shape(x, **{flag.name: getattr(given, flag.name) for flag in cases.flags})


def of_shapes(ops: Sequence[str], flags: argparse.Namespace, wanted: Wanted) -> list[Job]:
    def call_for(op: str, sizes: tuple[int, ...]) -> Callable[[], None]:
        def call() -> None:
            try:
                _call_with_shape(ALL_CASES[op], sizes, flags)
            except (ValueError, RuntimeError) as error:
                raise UsageError(f"{op} cannot take --shape {','.join(map(str, sizes))}: {error}") from None

        return call

    return _jobs_of([call_for(op, sizes) for op in ops for sizes in flags.shape], wanted)
