"""Tries Hidet's own `torch.compile` backend. What it finds is reported, and is not required to pass."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hpex_hidet._bench import clocks
from hpex_hidet._bench.models.resnet import resnet50
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.report import time_text
from hpex_hidet._cli.demo.tiny_llama import EMULATED_SIZE, HPEX_HIDET, TinyLlama
from hpex_hidet._runtime import settings
from hpex_hidet._runtime.isolation import Finding

_TOLERANCE = 1e-2  # of the largest result, as convolutions may use TF32
_TOKENS = 128

Model = tuple[Callable[[Tensor], Tensor], Tensor]


def _llama(place: torch.device) -> Model:
    model = TinyLlama(EMULATED_SIZE, _TOKENS).to(place)
    tokens = torch.randint(EMULATED_SIZE.vocabulary, (1, _TOKENS), device=place)
    return lambda tokens: model(HPEX_HIDET, tokens, None)[0], tokens


def _resnet(place: torch.device) -> Model:
    return resnet50().to(place).eval(), torch.randn(1, 3, 224, 224, device=place)


MODELS = {"a Llama layer with our ops": _llama, "ResNet-50": _resnet}


@torch.no_grad()
def compiles(name: str, backend: str, place: torch.device) -> Finding:
    """Inference in float32, with random weights."""
    if backend == "hidet":
        import hidet

        hidet.option.cache_dir(str(settings.cache_folder() / "hidet"))
    torch.manual_seed(0)
    eager, x = MODELS[name](place)
    compiled, expected = torch.compile(eager, backend=backend), eager(x)
    error = ((compiled(x) - expected).abs().max() / expected.abs().max()).item()
    if not error <= _TOLERANCE:
        return Finding("failed", f"the result is off by {error:.1e} of its size")
    timings = race({"eager": [partial(eager, x)], backend: [partial(compiled, x)]}, Rules(clocks.wall_time, seconds=1))
    times = ", ".join(f"{form} {time_text(timing.median)}" for form, timing in timings.items())
    return Finding("passed", f"off by {error:.1e} of its size; {times}")
