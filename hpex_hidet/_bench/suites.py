"""What each name given to `bench` stands for."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._bench import case, clocks, gaudi_mode
from hpex_hidet._bench.clocks import Call
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Result
from hpex_hidet._cases import ALL_CASES, optimizers
from hpex_hidet._cases.case import Benchmark, Inputs, Sample
from hpex_hidet._runtime.isolation import one_line
from hpex_hidet._runtime.program import CompileError
from hpex_hidet.normalization import FusedRMSNorm

ONLY_WHEN_NAMED = ("model", "gaudi")
NAMES = (*ALL_CASES, "host", *ONLY_WHEN_NAMED)

Job = Callable[[], Result]

_CPU_RULES = Rules(clocks.host_time, seconds=2.0)
_GPU_RULES = Rules(clocks.kernel_time, seconds=0.3, most_calls=16)
_HOST_RULES = Rules(clocks.host_time, seconds=1.0, most_calls=100)
_MODEL_RULES = Rules(clocks.wall_time, seconds=5.0)
_MODEL_GROUP = "Whole model"


def _host_calls() -> list[Benchmark]:
    """One token of a small model, so that the kernel's own time counts for little."""
    width, eps = 576, 1e-6

    def arguments(make: Inputs) -> tuple[Tensor, Tensor]:
        return make.normal(1, 1, width, dtype=torch.bfloat16), make.normal(width, dtype=torch.bfloat16)

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, (width,), weight, eps)

    doors = {
        "functional.rms_norm": lambda x, weight: functional.rms_norm(x, (width,), weight, eps),
        "FusedRMSNorm.apply": lambda x, weight: FusedRMSNorm.apply(x, weight, eps),
    }
    samples = [Sample(f"{name} [1, 1, {width}] bf16", door, eager, arguments) for name, door in doors.items()]
    return [Benchmark("Host time of one call", sample, lambda device: {"F.rms_norm": eager}) for sample in samples]


def host_benchmarks() -> list[Benchmark]:
    return [*_host_calls(), *optimizers.host_steps()]


def _time_model(label: str, patched: Call, stock: Call) -> Result:
    timings = race({"ours": [patched], "stock": [stock]}, _MODEL_RULES)
    return Result(_MODEL_GROUP, label, timings.pop("ours"), timings)


def _model_jobs(workloads: Iterable[tuple[str, Call, Call]]) -> Iterator[Job]:
    try:
        for workload in workloads:
            yield partial(_time_model, *workload)
    except CompileError:
        raise
    except RuntimeError as error:  # each workload checks its logits as it is made
        yield partial(Result, _MODEL_GROUP, "patched model", failure=one_line(error))


def _time_gaudi_mode(model: str, device: torch.device) -> Result:
    with gaudi_mode.trainer(model, "hpu") as ours, gaudi_mode.trainer(model, str(device)) as plain:
        timings = race({"ours": [ours], "plain torch": [plain]}, Rules(clocks.host_time, seconds=20.0))
    return Result("Gaudi mode", f"{gaudi_mode.STEPS} training steps, {model}", timings.pop("ours"), timings)


def jobs(name: str, device: torch.device) -> Iterable[Job]:
    """Each job times one case. `model` raises ImportError without transformers."""
    if name == "model":
        from hpex_hidet._bench.models import model_workloads

        return _model_jobs(model_workloads(device))
    if name == "gaudi":
        return [partial(_time_gaudi_mode, model, device) for model in gaudi_mode.MODELS]
    if name == "host":
        return [partial(case.run, benchmark, device, _HOST_RULES) for benchmark in host_benchmarks()]
    rules = _GPU_RULES if device.type == "cuda" else _CPU_RULES
    return [partial(case.run, benchmark, device, rules) for benchmark in ALL_CASES[name].benchmarks(device)]
