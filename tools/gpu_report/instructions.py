"""Single instructions on the GPU and in the emulator. They test the model of a GPU on which the test suite relies."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from _hpex_kernels.kernel import Kernel, Target
from _hpex_kernels.lib.tiling import has_short_fp8_sums
from _hpex_kernels.probes.schedule import (
    CP_ASYNC,
    EXP2,
    LDMATRIX,
    MMA,
    PACK,
    PACK_FP8,
    RED,
    VALUES,
    WIDEN,
    WIDEN_FP8,
    Problem,
    Schedule,
)
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, Inputs
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report.launches import served

fp32, bf16, fp16 = DTYPES
_FP8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 3.4e38, 65519.0, 65520.0, 3e-8, 2.0**-25, 1e-40, -126.0, -127.0)
_TIES = (1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11)


@dataclass(frozen=True)
class Probe:
    kernel: Kernel[Problem, Schedule]
    problem: Problem
    source: Callable[[Inputs], Tensor]
    result_size: int
    result_dtype: torch.dtype
    relative: float = 0.0
    absolute: float = 0.0
    """With neither tolerance the bits must be equal, but for a NaN's. PTX leaves some roundings open."""
    is_fp8: bool = False

    def fits(self, target: Target) -> bool:
        return not self.is_fp8 or target.generation >= 89

    def model(self, target: Target) -> Device:
        """The emulator that should behave as the target does."""
        if not self.is_fp8:
            return plans.emulator("sm_80")
        return plans.emulator("sm_89" if has_short_fp8_sums(target) else "sm_90")

    def run(self, device: Device, source: Tensor) -> Tensor:
        result = source.new_full((self.result_size,), 77, dtype=self.result_dtype)
        plans.plan(self.kernel, self.problem, device).launch(source=source, result=result)
        return result.cpu()


def _reals(dtype: torch.dtype, make: Inputs) -> Tensor:
    chosen = torch.tensor(_SPECIAL + _TIES)
    return torch.cat([chosen, make.normal(VALUES - len(chosen), scale=8)]).to(dtype)


def _pairs_of_terms(make: Inputs) -> Tensor:
    """Among them a subnormal term on either side, and a subnormal sum."""
    chosen = torch.tensor([2e-38, 1e-40, 1e-40, 2e-38, 2e-38, -2.1e-38, math.inf, -math.inf, 1 + 2.0**-23, 2.0**-24])
    return torch.cat([chosen, make.normal(256 - len(chosen))])


def _counting(count: int, make: Inputs) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.int16)


def _operands(dtype: torch.dtype, whole: bool, make: Inputs) -> Tensor:
    """Six words a lane. Whole numbers give exact sums, so they test the layout alone."""
    values = make.normal(32, 6 * 4 // dtype.itemsize)
    return (values.mul(4).round() + 0.0 if whole else values).to(dtype)


def _fp8_reals(make: Inputs) -> Tensor:
    """With each format's ties, those among its subnormals too, and both sides of where it saturates."""
    ties = [size * 2.0**power for size in (1, 3) for power in (-10, -17)] + [1.0625, 1.1875, 1.125, 1.375]
    chosen = torch.tensor([*_SPECIAL, *ties, 448.0, 464.0, -465.0, 57344.0, 61440.0, -61441.0])
    return torch.cat([chosen, make.normal(VALUES - len(chosen), scale=8)])


def _every_code(dtype: torch.dtype, make: Inputs) -> Tensor:
    return torch.arange(VALUES).to(torch.uint8).view(dtype)


def _fp8_operands(a: torch.dtype, b: torch.dtype, whole: bool, make: Inputs) -> Tensor:
    """As bytes. Sums of small whole numbers fit in 14 bits; the others show how many bits a sum keeps."""
    values = (make.integers(32, 24, below=15) - 7.0) if whole else make.normal(32, 24)
    return torch.cat([values[:, :16].to(a).view(torch.uint8), values[:, 16:].to(b).view(torch.uint8)], dim=1)


def _fp8_probes() -> dict[str, Probe]:
    probes, probe = {}, partial(Probe, is_fp8=True)
    for name, format_name in _FP8.items():
        dtype, problem = getattr(torch, format_name), Problem(format_name)
        probes[f"cvt to {name}"] = probe(PACK_FP8, problem, _fp8_reals, VALUES, dtype)
        probes[f"cvt from {name}"] = probe(WIDEN_FP8, problem, partial(_every_code, dtype), VALUES, fp16)
    for (a_name, a), (b_name, b) in itertools.product(_FP8.items(), repeat=2):
        name, problem = f"mma.sync {a_name} x {b_name}", Problem(a, b_dtype=b)
        operands = partial(_fp8_operands, getattr(torch, a), getattr(torch, b))
        probes[f"{name}, whole numbers"] = probe(MMA, problem, partial(operands, True), 128, fp32)
        if a == b:  # within a few of the last places of 14 bits, for sums below 64
            probes[name] = probe(MMA, problem, partial(operands, False), 128, fp32, absolute=2.0**-6)
    return probes


def _probes() -> dict[str, Probe]:
    rows = partial(_counting, 256)
    probes = {
        "ldmatrix": Probe(LDMATRIX, Problem(), rows, 256, torch.int16),
        "ldmatrix.trans": Probe(LDMATRIX, Problem(transposed=True), rows, 256, torch.int16),
        "cp.async": Probe(CP_ASYNC, Problem(), partial(_counting, 13 * 40), 1024, torch.int16),
        "ex2.approx": Probe(EXP2, Problem(), partial(_reals, fp32), VALUES, fp32, relative=2.0**-21),
        "red.add": Probe(RED, Problem(), _pairs_of_terms, 128, fp32),
    }
    for dtype in DTYPES:
        name, problem = SHORT_NAMES[dtype], Problem(DTYPE_NAMES[dtype])
        probes[f"mma.sync {name}, whole numbers"] = Probe(MMA, problem, partial(_operands, dtype, True), 128, fp32)
        probes[f"mma.sync {name}"] = Probe(MMA, problem, partial(_operands, dtype, False), 128, fp32, absolute=1e-4)
        if dtype is not fp32:
            probes[f"cvt to {name}"] = Probe(PACK, problem, partial(_reals, fp32), VALUES, dtype)
            probes[f"cvt from {name}"] = Probe(WIDEN, problem, partial(_reals, dtype), VALUES, fp32)
    return probes


PROBES = _probes() | _fp8_probes()


def _bits(values: Tensor) -> Tensor:
    return values.view(_BITS[values.itemsize]).flatten()


def compare(name: str, place: torch.device) -> Finding:
    """The data holds the bits of the input and of both results."""
    probe, device = PROBES[name], served(place)
    if not probe.fits(device.target):
        return Finding("skipped", f"{device.target.arch} has no such instruction")
    source = probe.source(Inputs("cpu"))
    real, modelled = probe.run(device, source.to(place)), probe.run(probe.model(device.target), source)
    same = (_bits(real) == _bits(modelled)) | (real.isnan() & modelled.isnan())
    tolerant = bool(probe.relative or probe.absolute)
    passed = (real.isclose(modelled, probe.relative, probe.absolute, equal_nan=True) if tolerant else same).all()
    data = {"source": _bits(source).tolist(), "device": _bits(real).tolist(), "emulator": _bits(modelled).tolist()}
    return Finding(
        "passed" if passed else "failed", f"{same.sum()} of {len(same)} values have the emulator's bits", data
    )
