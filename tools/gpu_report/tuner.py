"""What is asked of the tuner. Each check needs a new process, as it moves the cache."""

import os
import tempfile
from collections.abc import Callable
from functools import partial

import torch

from hpex_hidet import tuning
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.fp8_gemm import cases as fp8_gemm
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report import ops, users_kernels

BUDGET_SECONDS = 60


def _of_sample(sample: Sample, make: Inputs) -> Callable[[], object]:
    return partial(ops.results, sample, sample.arguments(make))


def _matmul(size: int, make: Inputs) -> Callable[[], object]:
    return partial(users_kernels.example("matmul"), *make.normal(3, size, size))


def _attention(size: int, make: Inputs) -> Callable[[], object]:
    shape = attention.Shape(2, 8, 2, size, size, 128)
    return _of_sample(attention_training.sample(shape, torch.bfloat16, causal=True), make)


CALLS: dict[str, Callable[[int, Inputs], Callable[[], object]]] = {
    "RMSNorm": lambda size, make: _of_sample(rms_norm.sample((size, 4096), torch.bfloat16), make),
    "a user's kernel": _matmul,
    "attention": _attention,
    "FP8 GEMM": lambda size, make: _of_sample(fp8_gemm.sample((size, size, size)), make),
}


def _faults(report: tuning.Report) -> list[str]:
    faults = [
        f"{case.kernel} {case.status}: {case.note}" for case in report.cases if case.status in ("failed", "skipped")
    ]
    return faults + [
        f"{case.kernel} {candidate.schedule} {candidate.status}: {candidate.detail}"
        for case in report.cases
        for candidate in case.candidates
        if candidate.status not in ("timed", "not run")
    ]


def _tune(call: Callable[[], object]) -> Finding:
    first = tuning.tune(call, budget=BUDGET_SECONDS)
    print(first)
    if faults := _faults(first):
        return Finding("failed", "; ".join(faults))
    if not first.cases or any(case.status == "unfinished" for case in first.cases):
        return Finding("not run", f"unfinished after {BUDGET_SECONDS} s")
    if any(case.status != "stored" for case in tuning.tune(call).cases):
        return Finding("failed", "a second run did not find the first one's results")
    return Finding("passed", "; ".join(f"{case.kernel} {case.speedup:.2f}x, {case.schedule}" for case in first.cases))


def tunes(name: str, place: torch.device) -> Finding:
    """The emulator times nothing, so a rehearsal tunes the CPU's kernels."""
    with tempfile.TemporaryDirectory() as cache:  # or the winners would replace the defaults in later benchmarks
        os.environ.update(HPEX_HIDET_CACHE=cache, HPEX_HIDET_BACKEND="auto")
        return _tune(CALLS[name](2048 if place.type == "cuda" else 64, Inputs(place)))
