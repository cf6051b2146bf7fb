"""The examples of tiles: right at awkward sizes, and on a GPU timed beside their references."""

import runpy
from functools import partial

import torch

from hpex_hidet import tuning
from hpex_hidet._cases.case import Inputs
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report.programs import EXAMPLES

SHAPES = {
    "fused_linear": lambda size: [(size, size), (size, size), (size,), (size, size)],
    "flash_attention": lambda size: [(1, 32 if size > 1000 else 1, size, 64)] * 4,
}
_CONSTANTS = {"flash_attention": {"width": 64}}


def check(name: str, place: torch.device) -> Finding:
    """Only rows of 136 can be copied with `cp.async`."""
    example, make = runpy.run_path(str(EXAMPLES / "kernels" / f"{name}.py")), Inputs(place)
    kernel, reference, constants = example[name], example["reference"], _CONSTANTS.get(name, {})
    for size, dtype in (136, torch.float32), (136, torch.bfloat16), (131, torch.bfloat16):
        kernel.check(reference, *(make.normal(*shape, dtype=dtype) for shape in SHAPES[name](size)), **constants)
    if place.type != "cuda":
        return Finding("passed")
    *inputs, output = (make.normal(*shape, dtype=torch.bfloat16) for shape in SHAPES[name](4096))
    contenders = {"torch": partial(reference, *inputs), "tiles": partial(kernel, *inputs, output, **constants)}
    seconds = tuning.benchmark(contenders, check=False).seconds[""]
    return Finding("passed", ", ".join(f"{who} {time * 1e6:.0f} µs" for who, time in seconds.items()), seconds)
