import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from hpex_hidet._cases.accuracy import measure
from hpex_hidet._runtime import card, events

BACKENDS = ["cpu", "emulator", *(["cuda"] if card.is_gpu() else [])]


def assert_accurate(sample, make, grad=None):
    failures = [str(comparison) for comparison in measure(sample, make, grad) if not comparison.passed]
    assert not failures, f"{sample.label}: {'; '.join(failures)}"


@contextmanager
def recorded(kind):
    """Collects the runtime's events of one kind."""
    seen = []
    with events.subscribe(lambda event: seen.append(event) if isinstance(event, kind) else None):
        yield seen


@contextmanager
def python_run():
    """The names of the functions, each with its file."""
    seen = set()
    sys.setprofile(lambda frame, *_: seen.add((frame.f_code.co_name, frame.f_code.co_filename)))
    try:
        yield seen
    finally:
        sys.setprofile(None)


def run_python(code, *, check=True, **variables):
    """Runs `code` in a new process, with further environment variables."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def far_apart(rows, dim=-2):
    """A copy of `rows` in which one axis has a stride of 2**30 elements. Only the pages that it touches take memory."""
    rows = rows.movedim(dim, 0).contiguous()
    storage = rows.new_empty((len(rows) - 1) * 2**30 + rows[0].numel())
    return storage.as_strided(rows.shape, (2**30, *rows.stride()[1:])).copy_(rows).movedim(0, dim)


def before_guard_page(tensor):
    """A copy that ends where memory stops being readable."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@st.composite
def views(draw, leading_axes):
    """Draws a function of `(make, width, dtype)` that gives a tensor with permuted, sliced or broadcast axes."""
    sizes = draw(leading_axes)
    order = draw(st.permutations(range(len(sizes))))
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in sizes]
    margin, last_step = draw(st.sampled_from([(0, 1), (0, 1), (8, 1), (0, 2)]))

    def view(make, width, dtype):
        stored = [max(sizes[axis] * steps[axis], 1) for axis in order]
        tensor = make.normal(*stored, width * last_step + margin, dtype=dtype, scale=3)
        tensor = tensor.permute(*(order.index(axis) for axis in range(len(sizes))), -1)
        tensor = tensor[(*(slice(None, None, step or 1) for step in steps), slice(margin, None, last_step))]
        return tensor.expand(*sizes, width)

    return view


def property_test(**strategies):
    """Hypothesis's `given`, for a test that takes fixtures too. Its examples may share them."""
    tolerate_fixtures = hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
    return lambda test: tolerate_fixtures(hypothesis.given(**strategies)(test))


def quick_first(cases, count=1):
    """For `parametrize`. The cases after the first `count` are more of the same kind, and left to `make test-full`."""
    cases = [case if type(case) is tuple else (case,) for case in cases]
    return [pytest.param(*case, marks=[pytest.mark.slow] * (number >= count)) for number, case in enumerate(cases)]
