"""Compare each op with its reference on the device at hand."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch
from tqdm import tqdm

from hpex_hidet._cases.accuracy import measure
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli.common import device_with_kernels, known_ops, progress
from hpex_hidet._runtime import cxx, events, nvrtc, plans
from hpex_hidet._runtime.admission import UNTRIED
from hpex_hidet._runtime.isolation import Finding, Task, run_tasks

_SECONDS_A_SAMPLE = 180  # with its compiles, on a slow machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"{', '.join(ALL_CASES)} (default: all)")


def _is_cuda_launch(event: events.Event) -> bool:
    return isinstance(event, events.Launched) and not event.build.target.is_cpu


def check_sample(sample: Sample, device: torch.device) -> Finding:
    seen: list[events.Event] = []
    with events.subscribe(seen.append):
        comparisons = measure(sample, Inputs(device))
        if sample.gradients and any(map(_is_cuda_launch, seen)):  # some have another backward pass by default
            comparisons += measure(sample, Inputs(device), atomics=True)
    for event in seen:
        if isinstance(event, events.FellBack):
            return Finding("failed", f"{event.op} ran in plain PyTorch, as {event.reason}")
        if isinstance(event, events.Refused) and not event.complaint.startswith(UNTRIED):
            return Finding("failed", f"at first use, {event.build.kernel.name} {event.complaint}")
    if not any(isinstance(event, events.Launched) for event in seen):
        return Finding("failed", "no kernel ran")
    if wrong := [str(comparison) for comparison in comparisons if not comparison.passed]:
        return Finding("failed", "; ".join(wrong))
    return Finding("passed", str(comparisons[0]))


def _check_numbered(op: str, number: int, device: torch.device) -> Finding:
    """Samples hold lambdas, so a child process is given their numbers."""
    return check_sample(ALL_CASES[op].samples[number], device)


def tasks_for(ops: Sequence[str], device: torch.device) -> list[Task]:
    return [
        Task(f"{op}: {sample.label}", partial(_check_numbered, op, number, device), _SECONDS_A_SAMPLE)
        for op in ops
        for number, sample in enumerate(ALL_CASES[op].samples)
    ]


def run(arguments: argparse.Namespace) -> int:
    ops = known_ops(arguments.ops, ALL_CASES) or list(ALL_CASES)
    device = device_with_kernels()
    compiler = nvrtc.version() if device.type == "cuda" else cxx.version()  # a missing one is said once
    served = plans.device_for(device)
    assert not isinstance(served, str)
    print(f"Checking against float64 on {served.target}, with {compiler}", flush=True)

    tasks, passed = tasks_for(ops, device), 0
    with closing(run_tasks(tasks)) as outcomes:
        for outcome in progress(outcomes, "check", len(tasks)):
            passed += outcome.status == "passed"
            status = "ok" if outcome.status == "passed" else outcome.status.upper()
            tqdm.write(f"{status:8}{outcome.label} ({outcome.detail})")
    print(f"{passed} of {len(tasks)} passed")
    return 0 if passed == len(tasks) else 1
