"""Atomics, random numbers, `argmax`, scans, FP8 and `print` in users' kernels. All their results are exact."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import Inputs, Sample


def _atomics(dtype: torch.dtype, make: Inputs) -> Sample:
    """Small whole numbers, whose sums are exact in any order. Neighbouring 16-bit elements share a word."""
    from hpex_hidet import script

    @script.kernel
    def scatter(x: Any, bins: Any, out: Any) -> None:
        for i in script.parallel(len(x)):
            script.atomic_add(out, (0, bins[i]), x[i])
            script.atomic_max(out, (1, bins[i]), x[i])
            script.atomic_min(out, (2, bins[i]), x[i])
            if script.atomic_cas(out, (3, bins[i]), 0, 1) == 0:
                script.atomic_add(out, (4, bins[i]), 1)

    def ours(x: Tensor, bins: Tensor) -> Tensor:
        mode, warns = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(False)
        try:
            scatter(x, bins, out := x.new_zeros(5, 33))
        finally:
            torch.use_deterministic_algorithms(mode, warn_only=warns)
        return out

    def plain(x: Tensor, bins: Tensor) -> Tensor:
        spread = x[:, None] * (is_in := bins[:, None] == torch.arange(33, device=x.device))
        return torch.stack([spread.sum(0), spread.amax(0), spread.amin(0), is_in.any(0), is_in.any(0)]).to(x.dtype)

    arguments = (make.integers(5000, below=5) - 2).to(dtype), make.integers(5000, below=33)
    return Sample("", ours, plain, lambda _: arguments, is_exact=True)


def _rows(make: Inputs) -> Sample:
    from hpex_hidet import script

    @script.kernel
    def summarise(x: Any, best: Any, totals: Any, small: Any, noise: Any) -> None:
        rows, width = x.shape
        for i in script.parallel(rows):
            best[i] = script.argmax(x[i, j] for j in script.parallel(width))
            for j, total in script.scan(x[i, j] for j in script.parallel(width)):
                totals[i, j], small[i, j], noise[i, j] = total, x[i, j], script.rand(7, (i, j))
            print(f"row {i}")

    def ours(x: Tensor) -> tuple[Tensor, ...]:
        best, small = x.new_empty(len(x), dtype=torch.int64), torch.empty_like(x, dtype=torch.float8_e4m3fn)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            summarise(x, best, totals := torch.empty_like(x), small, noise := torch.empty_like(x))
        assert sorted(printed.getvalue().splitlines()) == [f"row {i}" for i in range(len(x))], printed.getvalue()
        return best, totals, small.to(x.dtype), noise

    x = make.integers(9, 1000, below=400).float()
    on_host = script.rand(7, (torch.arange(9)[:, None], torch.arange(1000)))

    def plain(x: Tensor) -> tuple[Tensor, ...]:
        return x.argmax(1), x.long().cumsum(1).to(x.dtype), x.to(torch.float8_e4m3fn).to(x.dtype), on_host.to(x)

    return Sample("", ours, plain, lambda _: [x], is_exact=True)


KERNELS: dict[str, Callable[[Inputs], Sample]] = {
    **{f"atomics on {name}": partial(_atomics, getattr(torch, name)) for name in ("float32", "bfloat16", "int64")},
    "argmax, a scan, FP8, random numbers and print": _rows,
}
