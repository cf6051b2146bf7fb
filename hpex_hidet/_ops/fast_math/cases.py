import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._cases.peers import compiled
from hpex_hidet.gaudi._operators.fast_math import exp_fast_math, rsqrt_fast_math, sqrt_fast_math

fp32, bf16, fp16 = DTYPES

OPERATORS = {"exp": exp_fast_math, "sqrt": sqrt_fast_math, "rsqrt": rsqrt_fast_math}


def sample(function: str, shape: tuple[int, ...], dtype: torch.dtype, name: str = "") -> Sample:
    def arguments(make: Inputs) -> tuple[Tensor]:
        x = make.normal(*shape, dtype=dtype)
        return (x if function == "exp" else x.abs() + 0.05,)

    label = f"{function} {name}".strip() + f" {list(shape)} {SHORT_NAMES[dtype]}"
    return Sample(label, OPERATORS[function], getattr(torch, function), arguments, gradients=(0,))


SAMPLES = [
    sample("exp", (3, 7, 13), bf16),
    sample("rsqrt", (5, 8001), fp32),
    sample("sqrt", (9, 200), fp16),
    Sample("sliced bf16", exp_fast_math, torch.exp, lambda m: (m.normal(4, 6, 256, dtype=bf16)[::2, 1:, :200],), (0,)),
    Sample("misaligned bf16", exp_fast_math, torch.exp, lambda m: (m.misaligned(3, 700, dtype=bf16),), (0,)),
]

BAD_CALLS = [
    BadCall("integers", exp_fast_math, lambda m: (m.integers(8, below=9),), TypeError, "self must have dtype.*int64"),
    BadCall("a number", sqrt_fast_math, lambda m: (2.0,), TypeError, "self must be a tensor, got float"),
    BadCall("sparse", rsqrt_fast_math, lambda m: (m.normal(2, 8).to_sparse(),), TypeError, "self must be a dense"),
]


def _peers(function: str, device: torch.device) -> dict[str, Callable[..., Tensor]]:
    plain = getattr(torch, function)
    return {"eager": plain, "torch.compile": compiled(lambda x: plain(x))}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 8 if device.type == "cuda" else 1
    shapes = [
        ("exp", "GPT-2 scores", (batch, 12, 1024, 1024)),
        ("sqrt", "BERT's second moments", (3072 * batch, 768)),
        ("rsqrt", "Llama's second moments", (4096, 4096)),
    ]
    benchmarks = []
    for dtype in (bf16, fp32):
        for function, name, shape in shapes:
            case, peers = sample(function, shape, dtype, name), functools.partial(_peers, function)
            size = torch.Size(shape).numel() * dtype.itemsize
            benchmarks.append(Benchmark("Fast maths forward", replace(case, gradients=()), peers, 2 * size))
            if dtype is bf16:
                benchmarks.append(Benchmark("Fast maths backward", case, peers, 3 * size))
    return benchmarks


CASES = Cases("fast_math", SAMPLES, BAD_CALLS, _benchmarks)
