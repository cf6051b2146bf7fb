"""The cast of the FP8 layers, whose scales are guesses from earlier steps. Each is checked against the input."""

import torch
from torch import Tensor

from _hpex_kernels.fp8_cast.schedule import FITTED_CAST, Copy, Problem
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.checks import NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.scales import check_single
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fp8_cast import reference
from hpex_hidet._ops.fp8_cast.arguments import FittedCast
from hpex_hidet._ops.fp8_cast.ops import check_seed, input_rows, small_input
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def _allocate(call: FittedCast) -> list[Tensor]:
    input, copies = call.input, call.copies
    checks.has_dtype("input", input)
    for copy in copies:
        check_single("scale", copy.scale, input)
    if call.seed is not None:
        check_seed(call.seed, input)
    numbers = [input.new_empty(shape, dtype=torch.float32) for shape in ((len(copies),), ())]
    return [*(input.new_empty(input.shape, dtype=copy.dtype) for copy in copies), *numbers]


def _run(device: Device, outputs: list[Tensor], call: FittedCast) -> Repeat | None:
    (*made, inverses, amax), input, wanted = outputs, call.input, call.copies
    if not input.numel():
        inverses.copy_(reference.fitted_cast(*call)[-2])
        amax.zero_()
        return None
    checks.fits_kernels("input", input)
    matrix, aligned = input_rows(device, input, needs_rows=call.seed is not None)
    copies = tuple(Copy(NAMES[copy.dtype], "one", copy.stochastic, True, False) for copy in wanted)
    tensors = [tensor for output, copy in zip(made, wanted, strict=True) for tensor in (output, copy.scale)]
    chosen = plan(FITTED_CAST, Problem(NAMES[input.dtype], copies, True, aligned), device, (matrix.rows, matrix.width))
    launch = chosen.launch(
        **matrix._asdict(),
        **dict(amax=amax, inverses=inverses, seed=call.seed, tensors=tensors, margin=call.margin),
        workers=layout.cpu_workers(device, input),
    )
    return Repeat(launch)


def _small_call(call: Named, make: Maker) -> Named:
    """The first scale saturates, so both passes run."""
    return {
        "input": small_input(call["input"], make),
        "scale": make.broadcast(call["scale"], [], make.between(1e5, 2e5)),
        "second_scale": make.broadcast(call["second_scale"], [], lambda shape: torch.full(shape, 2048.0)),
        "seed": make.tensor(call["seed"], [1], make.integers(0, 2**62)),
    }


fitted_cast_op = Op(
    "fp8_fitted_cast", FittedCast, _allocate, _run, reference.fitted_cast, Family("fp8_cast", _small_call)
)
"""Returns the copies, the inverses of the scales that they have, and the largest finite magnitude."""
