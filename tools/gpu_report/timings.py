"""The benchmarks, one case to a task. A finding's data is a list of results."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from hpex_hidet._bench import case, clocks, suites
from hpex_hidet._bench.race import Rules
from hpex_hidet._bench.result import Result
from hpex_hidet._cases.case import Benchmark
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._runtime.isolation import Finding


def benchmarks(name: str, place: torch.device) -> Sequence[Benchmark]:
    return suites.host_benchmarks() if name == "host" else ALL_CASES[name].benchmarks(place)


def _finding(results: list[Result]) -> Finding:
    failures = [result.failure for result in results if result.failure]
    return Finding("failed" if failures else "passed", "; ".join(failures), results)


def _tuning_unsaved() -> AbstractContextManager[None]:
    """Inductor must tune its kernels when the GPU is quiet, and not reuse what it chose during `compile_ahead`."""
    from torch._inductor import config

    return config.patch(autotune_local_cache=False)


def compile_ahead(name: str, number: int, place: torch.device) -> Finding:
    """Fills our cache and Inductor's while other processes do the same, so that timing need not wait for compilers."""
    with _tuning_unsaved():
        result = case.run(benchmarks(name, place)[number], place, Rules(lambda calls: 1.0, seconds=0))
    torch.cuda.empty_cache()
    return Finding("failed", result.failure) if result.failure else Finding("passed")


def time_case(name: str, number: int, place: torch.device) -> Finding:
    with _tuning_unsaved():
        return _finding([list(suites.jobs(name, place))[number]()])


def time_models(place: torch.device) -> Finding:
    try:
        jobs = suites.jobs("model", place)
    except ImportError as error:
        return Finding("skipped", str(error))
    return _finding([job() for job in jobs])


def rehearse(name: str, place: torch.device) -> Finding:
    """The same steps on a tiny sample, whose times mean nothing."""
    of_host = (benchmark.sample for benchmark in suites.host_benchmarks() if not benchmark.in_place)
    sample = next(of_host) if name == "host" else ALL_CASES[name].simplest
    tiny = Benchmark(f"{name} (rehearsal, no measurement)", sample, lambda _: {"reference": sample.reference}, 4096)
    return _finding([case.run(tiny, place, Rules(clocks.wall_time, seconds=0))])
