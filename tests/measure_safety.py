"""Reproduces the figure in docs/kernel-safety.md: what the tests of indices cost the example kernels, on the CPU.

Each is timed in turns with a copy that was built with no tests and no proofs. Run it on an idle machine.
"""

import runpy
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate

from hpex_hidet.script import _lowering
from hpex_hidet.script._builder import Builder

EXAMPLES = Path(__file__).parents[1] / "examples" / "kernels"
SECONDS_EACH = 1.0


def cases():
    """Each has the example, its kernel, and the arguments."""

    def normal(*shape, count=1):
        return [torch.randn(shape) for _ in range(count)]

    x, y, z = normal(512, 1024, count=3)
    weight, indices = torch.randn(1024), torch.empty(256, 8, dtype=torch.int64)
    yield "add", "add_kernel", [x, y, z], {}
    yield "relu", "gate", [x, y, 0.0, z], {}
    yield "topk", "topk_kernel", [*normal(256, 2000), *normal(256, 8), indices], {}
    yield "matmul", "matmul", normal(384, 384, count=3), {}
    yield "rms_norm", "forward_kernel", [x, weight, 1e-6, z], {}
    yield "rms_norm", "backward_kernel", [y, x, weight, 1e-6, z, *normal(64, 1024)], {}
    yield "fused_linear", "fused_linear", [*normal(512, 512, count=2), *normal(512), *normal(512, 512)], {}
    yield "flash_attention", "flash_attention", normal(1, 2, 512, 64, count=4), {"width": 64}


def prepared(example, name, arguments, keywords):
    kernel = runpy.run_path(str(EXAMPLES / f"{example}.py"))[name]
    kernel(*arguments, **keywords)
    return lambda: kernel(*arguments, **keywords)


def seconds_of(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def measure(case):
    safe = prepared(*case)
    with (
        mock.patch.multiple(Builder, in_bounds=lambda *_: True, check=lambda *_: None),
        mock.patch.object(_lowering, "prove", return_value=None),
    ):
        bare = prepared(*case)
    turns, deadline = [], time.monotonic() + SECONDS_EACH
    while time.monotonic() < deadline:
        first, second, third, fourth = map(seconds_of, (safe, bare, bare, safe))
        turns.append(((first + fourth) / 2, (second + third) / 2))
    medians = [f"{statistics.median(times) * 1e6:.1f} µs" for times in zip(*turns, strict=True)]
    return [*case[:2], *medians, f"{statistics.median(a / b for a, b in turns) - 1:+.1%}"]


if __name__ == "__main__":
    print(tabulate(list(map(measure, cases())), ["Example", "Kernel", "With tests", "Without", "Cost"], "github"))
