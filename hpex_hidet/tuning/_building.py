"""Compiles ahead of time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from hpex_hidet._runtime import compiler, tuned
from hpex_hidet._runtime.events import Build
from hpex_hidet.tuning._builtin import BuiltinSubject
from hpex_hidet.tuning._recorder import Job

Item = TypeVar("Item")

_MOST_COMPILERS = 16


def in_parallel(compile_one: Callable[[Item], object], items: Sequence[Item]) -> Iterator[BaseException | None]:
    """What each compile raised, in order. They take turns at Hidet, and then their compilers overlap."""
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, _MOST_COMPILERS))
    try:
        for future in [pool.submit(compile_one, item) for item in items]:
            yield future.exception()
    finally:
        pool.shutdown(cancel_futures=True)


def _builds(job: Job) -> Iterator[Build]:
    """The default too, which other sizes and deterministic mode take. A user's kernel was built as its program ran."""
    if isinstance(job.subject, BuiltinSubject):
        yield job.subject.build(0)
        if job.stored:
            yield job.subject.build(tuned.number_in(job.space, job.stored) or 0)


def build(jobs: Iterable[Job]) -> None:
    builds = list(dict.fromkeys(build for job in jobs for build in _builds(job)))
    for error in tqdm(in_parallel(compiler.compiled, builds), "compiling", len(builds), leave=False, unit="program"):
        if error:
            raise error
