import functools
from collections.abc import Callable

import torch
from torch import Tensor

from _hpex_kernels.delayed_scaling.schedule import AS_GIVEN, AT_THE_INTERVAL, FROM_LARGEST, FROM_NEWEST
from hpex_hidet._cases.case import BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.delayed_scaling import record_op, reference, update_op
from hpex_hidet.experimental.transformer_engine.fp8 import _default_sf_compute
from hpex_hidet.experimental.transformer_engine.recipe import Format

_LIMITS = Format.HYBRID.value
_OPS, _REFERENCES = (record_op, update_op), (reference.record_, reference.update_)


def _step(
    record: Callable[..., None], update: Callable[..., Tensor], source: int, amaxes: Tensor, *state: Tensor
) -> tuple[Tensor, ...]:
    """What a layer does between one forward pass's casts and the next's, on a copy of its state."""
    scales, progress, history, newest = (tensor.clone() for tensor in state)
    record(history, newest, progress, amaxes, 0, 2 * len(amaxes), AT_THE_INTERVAL)
    used = update(scales, progress, history, newest, len(amaxes), *_LIMITS, 1, 4, source)
    return used, scales, progress, history, newest


def sample(label: str, measured: int, slots: int, length: int, source: int, steps: int = 8) -> Sample:
    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        amaxes, history = make.normal(measured, scale=9).exp(), make.normal(slots, length, scale=9).exp()
        progress = torch.tensor([steps, 0], device=make.device)
        return amaxes, history.new_ones(2, slots), progress, history, make.integers(slots, below=length).int()

    ours, plain = (functools.partial(_step, record, update, source) for record, update in (_OPS, _REFERENCES))
    return Sample(f"{label}, {slots} slots of {length} amaxes", ours, plain, arguments, is_exact=True)


SAMPLES = [
    sample("newest", 2, 5, 1, FROM_NEWEST),
    sample("largest", 4, 10, 1000, FROM_LARGEST),
    sample("given", 20, 43, 3, AS_GIVEN),
    sample("between updates", 2, 5, 16, FROM_LARGEST, steps=9),
]


def _one_amax(limit: float, margin: float) -> Callable[[Inputs], tuple[object, ...]]:
    return lambda make: (make.normal(1), make.normal(1), limit, margin)


BAD_CALLS = [
    BadCall("no limit", _default_sf_compute, _one_amax(0, 0), ValueError, "fp8_max must be positive"),
    BadCall("half a margin", _default_sf_compute, _one_amax(240, 0.5), TypeError, "margin must be an int"),
    BadCall("a number", _default_sf_compute, lambda m: (2.0, m.normal(1), 240, 0), TypeError, "amax must be a tensor"),
]


def _benchmarks(device: torch.device) -> list[Benchmark]:
    def benchmark(case: Sample, slots: int, length: int) -> Benchmark:
        def peers(device: torch.device) -> dict[str, Callable[..., object]]:
            return {"eager": case.reference, "torch.compile": compiled(lambda *state: case.reference(*state))}

        return Benchmark("Delayed scaling", case, peers, 3 * 4 * slots * length)

    shapes = ("Linear", 2, 5, 1, FROM_NEWEST), ("FusedAttention", 4, 10, 1024, FROM_LARGEST)
    return [benchmark(sample(*shape), *shape[2:4]) for shape in shapes]


CASES = Cases("delayed_scaling", SAMPLES, BAD_CALLS, _benchmarks)
