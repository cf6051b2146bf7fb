"""The `torch.compile` backend: whether each pattern is right on this GPU, and whether it beats Inductor there."""

from collections.abc import Collection
from functools import partial
from unittest import mock

import torch
from torch import nn

from hpex_hidet import compiler
from hpex_hidet._bench import clocks
from hpex_hidet._bench.compiled import Step, largest_error, placed, training_step
from hpex_hidet._bench.models import WORKLOADS, Workload
from hpex_hidet._bench.models.gpt import GPT, GPTConfig
from hpex_hidet._bench.models.llama import Llama, LlamaArgs
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.report import time_text
from hpex_hidet._runtime.isolation import Finding
from hpex_hidet.compiler import _rewrite
from hpex_hidet.compiler._backend import backend

_TOLERANCE = 1e-3
_TOKENS = 8192

TRIALS = {
    "rms_norm": ("Llama", {"rms_norm", "residual"}),
    "rope": ("Llama", {"rope"}),
    "gate": ("Llama", {"gate"}),
    "attention": ("Llama", {"attention"}),
    "cross_entropy": ("Llama", {"cross_entropy"}),
    "linear_cross_entropy": ("Llama", {"linear_cross_entropy"}),
    "layer_norm": ("GPT-2", {"layer_norm", "residual"}),
    "activation": ("GPT-2", {"activation"}),
    "written-out attention": ("GPT-2", {"written-out attention"}),
}
"""A model, and the kinds that are replaced in it. Those that gain belong in `compiler._choice.WINS_ON_A_GPU`."""


def _with_ours(kinds: Collection[str], workload: Workload, dtype: torch.dtype) -> Step:
    """Compiled with just these kinds, whatever the backend would choose."""
    step = training_step(torch.compile(workload[0], backend=backend, fullgraph=True), workload, dtype)
    with mock.patch.object(_rewrite, "reason_to_leave", lambda kind, *_: "" if kind in kinds else "it is not on trial"):
        step()
    return step


def agrees(name: str, place: torch.device) -> Finding:
    """A tiny model's loss and gradients in float32, with every kind but the linear layer replaced."""
    torch.manual_seed(0)
    compiler.report(clear=True)
    workload = placed(WORKLOADS[name]("tiny"), place)
    ours = _with_ours({kind for _, kinds in TRIALS.values() for kind in kinds}, workload, torch.float32)
    error = largest_error(ours(), training_step(workload[0], workload, torch.float32)())
    replaced = compiler.report().replaced
    detail = f"off by {error:.1e} of its size, with {', '.join(sorted(replaced)) or 'nothing'} replaced"
    return Finding("passed" if replaced and error <= _TOLERANCE else "failed", detail)


def _two_layers(name: str, place: torch.device) -> Workload:
    """Of the real width on a GPU. A small vocabulary would hide what the loss costs."""
    if place.type != "cuda":
        return WORKLOADS[name]("tiny")
    model: nn.Module = Llama(LlamaArgs(layers=2)) if name == "Llama" else GPT(GPTConfig(n_layer=2))
    length = LlamaArgs().max_tokens if name == "Llama" else GPTConfig().block_size
    tokens, labels = torch.randint(LlamaArgs().vocab, (2, _TOKENS // length, length))
    return model, (tokens, labels)


def gain(trial: str, place: torch.device) -> Finding:
    """A training step under bfloat16 autocast, so that what Inductor fuses with a pattern's neighbours counts."""
    torch.manual_seed(0)
    torch.compiler.reset()
    name, kinds = TRIALS[trial]
    workload = placed(_two_layers(name, place), place)
    ours, theirs = (
        _with_ours(kinds, workload, torch.bfloat16),
        training_step(torch.compile(workload[0]), workload, torch.bfloat16),
    )
    theirs()
    clock = partial(clocks.wall_time, gpus=[place] if place.type == "cuda" else [])
    timings = race({"ours": [ours], "Inductor": [theirs]}, Rules(clock, seconds=1))
    times = ", ".join(f"{contender} {time_text(timing.median)}" for contender, timing in timings.items())
    return Finding("passed", f"{timings['Inductor'].median / timings['ours'].median:.3f}x in a step of {name}: {times}")
