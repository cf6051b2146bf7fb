"""What each name given to `bench` stands for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from hpex_hidet._bench import case, clocks, compiled, gaudi_mode, limits, wrapped
from hpex_hidet._bench.clocks import Call
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Result
from hpex_hidet._cases.case import Benchmark
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._runtime.isolation import one_line
from hpex_hidet._runtime.program import CompileError

if TYPE_CHECKING:  # it needs transformers
    from hpex_hidet._cases.whole_model import Contest

ONLY_WHEN_NAMED = ("model", "large_model", "compiled", "gaudi")
NAMES = (*ALL_CASES, "host", "wrapped", *ONLY_WHEN_NAMED)

Job = Callable[[], Result]

_CPU_RULES = Rules(clocks.host_time, seconds=2.0)
_GPU_RULES = Rules(clocks.kernel_time, seconds=0.3, most_calls=16)
_HOST_RULES = Rules(clocks.host_time, seconds=1.0, most_calls=100)
_MODEL_RULES = Rules(clocks.wall_time, seconds=10.0)
_SUSTAINED = 16  # calls of a model's limit in a turn. One alone would show the machine's pace in a burst


def host_benchmarks() -> list[Benchmark]:
    return [benchmark for cases in ALL_CASES.values() for benchmark in cases.host_benchmarks()]


def _time_model(contest: "Contest", device: torch.device) -> Result:
    yardstick = limits.matmul(contest.flops, contest.dtype, device) if contest.flops else None
    yardstick = limits.read(contest.bytes_read, device) if contest.bytes_read else yardstick
    contenders: dict[str, Sequence[Call]] = {name: [call] for name, call in contest.peers.items()}
    contenders |= {"ours": [contest.patched]} | ({"limit": [*yardstick.calls] * _SUSTAINED} if yardstick else {})
    timings = race(contenders, _MODEL_RULES)
    limit = yardstick.limit(timings.pop("limit")) if yardstick else None
    return Result(contest.group, contest.label, timings.pop("ours"), timings, limit)


def _model_jobs(contests: Iterable["Contest"], device: torch.device) -> Iterator[Job]:
    try:
        for contest in contests:
            yield partial(_time_model, contest, device)
    except CompileError:
        raise
    except RuntimeError as error:  # each workload checks its logits as it is made
        yield partial(Result, "Whole model", "patched model", failure=one_line(error))


def _time_gaudi_mode(model: str, device: torch.device) -> Result:
    with gaudi_mode.trainer(model, "hpu") as ours, gaudi_mode.trainer(model, str(device)) as plain:
        timings = race({"ours": [ours], "plain torch": [plain]}, Rules(clocks.host_time, seconds=20.0))
    return Result("Gaudi mode", f"{gaudi_mode.STEPS} training steps, {model}", timings.pop("ours"), timings)


def jobs(name: str, device: torch.device) -> Iterable[Job]:
    """Each job times one case. `model` raises ImportError without transformers."""
    if name in ("model", "large_model"):
        from hpex_hidet._cases import whole_model

        return _model_jobs((whole_model.small_model if name == "model" else whole_model.large_model)(device), device)
    if name == "gaudi":
        return [partial(_time_gaudi_mode, model, device) for model in gaudi_mode.MODELS]
    if name == "compiled":
        return compiled.jobs(device)
    if name == "wrapped":
        return wrapped.jobs(device)
    if name == "host":
        return [partial(case.run, benchmark, device, _HOST_RULES) for benchmark in host_benchmarks()]
    rules = _GPU_RULES if device.type == "cuda" else _CPU_RULES
    return [partial(case.run, benchmark, device, rules) for benchmark in ALL_CASES[name].benchmarks(device)]
