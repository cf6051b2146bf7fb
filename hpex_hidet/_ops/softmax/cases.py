import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample, both_passes
from hpex_hidet._cases.peers import compiled
from hpex_hidet.kernels import CustomSoftmax

fp32, bf16, fp16 = DTYPES


def plain(x: Tensor, flavor: int) -> Tensor:
    return torch.softmax(x, -1)


def sample(shape: tuple[int, ...], dtype: torch.dtype, flavor: int = 0, name: str = "") -> Sample:
    label = f"{name} {list(shape)} {SHORT_NAMES[dtype]}{f' flavor {flavor}' if flavor else ''}".strip()

    def arguments(make: Inputs) -> tuple[Tensor, int]:
        return make.normal(*shape, dtype=dtype, scale=4), flavor

    return Sample(label, CustomSoftmax.apply, plain, arguments, gradients=(0,), slack=0.01 if flavor else 0.0)


def _extremes(make: Inputs) -> tuple[Tensor, int]:
    x = make.normal(7, 200, scale=4)
    x[0] += 1000
    x[1] -= 10000
    x[2, :150], x[3], x[4, 7], x[5, 199] = -math.inf, -math.inf, math.inf, math.nan
    return x, 0


SAMPLES = [
    *(sample((3, 7, 200), dtype) for dtype in DTYPES),
    sample((3, 1025), fp32),
    sample((70, 5), bf16),
    sample((3, 4096), fp16),
    sample((2, 70000), bf16),
    sample((2, 50257), fp32),
    sample((9, 200), bf16, flavor=1),
    sample((9, 200), fp32, flavor=2),
    Sample("large, infinite and NaN logits", CustomSoftmax.apply, plain, _extremes, gradients=(0,)),
    Sample("sliced rows", CustomSoftmax.apply, plain, lambda m: (m.normal(4, 6, 256)[::2, 1:, :200], 0), (0,)),
    Sample("functional, first axis", functional.softmax, torch.softmax, lambda m: (m.normal(200, 3, 5), 0), (0,)),
    Sample(
        "functional, bf16 to fp32",
        lambda x: functional.softmax(x, -1, dtype=fp32),
        lambda x: torch.softmax(x, -1, dtype=torch.promote_types(x.dtype, fp32)),
        lambda make: (make.normal(9, 200, dtype=bf16, scale=4),),
        gradients=(0,),
    ),
]

BAD_CALLS = [
    BadCall("integers", CustomSoftmax.apply, lambda m: (m.integers(2, 8, below=9), 0), TypeError, "inp.*int64"),
    BadCall("list", CustomSoftmax.apply, lambda m: ([1.0], 0), TypeError, "inp must be a tensor, got list"),
    BadCall(
        "flavor", CustomSoftmax.apply, lambda m: (m.normal(2, 8), 3), ValueError, "flavor must be 0, 1 or 2, got 3"
    ),
    BadCall("dim", functional.softmax, lambda m: (m.normal(2, 8), 2), IndexError, "dim must be from -2 to 1, got 2"),
    BadCall("dim's type", functional.softmax, lambda m: (m.normal(2, 8), 1.0), TypeError, "dim must be an integer"),
    BadCall("dtype", functional.softmax, lambda m: (m.normal(2, 8), 1, 3, torch.int32), TypeError, "dtype.*int32"),
]


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    return {"torch.softmax": plain, "torch.compile": compiled(plain)}


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 8 if device.type == "cuda" else 1
    shapes = {
        "BERT scores": (4 * batch, 12, 512, 512),
        "GPT-2 scores": (batch, 12, 1024, 1024),
        "Llama-3 logits": (64 * batch, 128256),
    }
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, shape in shapes.items():
            case, size = sample(shape, dtype, name=name), torch.Size(shape).numel() * dtype.itemsize
            benchmarks.append(Benchmark("Softmax forward", replace(case, gradients=()), _peers, 2 * size))
            benchmarks.append(Benchmark("Softmax backward", case, _peers, 3 * size))
    return benchmarks


def _with_shape(x: Tensor) -> None:
    both_passes(functional.softmax, (x, -1), (0,))


CASES = Cases("softmax", SAMPLES, BAD_CALLS, _benchmarks, with_shape=_with_shape)
