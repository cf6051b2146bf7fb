"""Single instructions on the GPU and in the emulator. They test the model of a GPU on which the test suite relies."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from _hpex_kernels.kernel import Kernel
from _hpex_kernels.probes.schedule import CP_ASYNC, EXP2, LDMATRIX, MMA, PACK, RED, VALUES, WIDEN, Problem, Schedule
from hpex_hidet._bench.isolation import Finding
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, Inputs
from hpex_hidet._cli.gpu_report.launches import served
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.device import Device

fp32, bf16, fp16 = DTYPES
_BITS = {2: torch.int16, 4: torch.int32}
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

    def run(self, device: Device, source: Tensor) -> Tensor:
        result = source.new_full((self.result_size,), 77, dtype=self.result_dtype)
        plans.plan(self.kernel, self.problem, device).launch((source, result), ())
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


PROBES = _probes()


def _bits(values: Tensor) -> Tensor:
    return values.view(_BITS[values.itemsize]).flatten()


def compare(name: str, place: torch.device) -> Finding:
    """The data holds the bits of the input and of both results."""
    probe = PROBES[name]
    source = probe.source(Inputs("cpu"))
    real, modelled = probe.run(served(place), source.to(place)), probe.run(plans.emulator("sm_80"), source)
    same = (_bits(real) == _bits(modelled)) | (real.isnan() & modelled.isnan())
    tolerant = bool(probe.relative or probe.absolute)
    passed = (real.isclose(modelled, probe.relative, probe.absolute, equal_nan=True) if tolerant else same).all()
    data = {"source": _bits(source).tolist(), "device": _bits(real).tolist(), "emulator": _bits(modelled).tolist()}
    return Finding(
        "passed" if passed else "failed", f"{same.sum()} of {len(same)} values have the emulator's bits", data
    )
