"""What Gaudi mode costs a training step that uses none of our kernels. Each contender has a process of its own."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hpex_hidet import core, gaudi
from hpex_hidet._bench import machine
from hpex_hidet._bench.clocks import Call
from hpex_hidet._runtime import settings

STEPS = 10
"""In each call, to dwarf the cost of asking another process."""


def _convolutions() -> nn.Module:
    layers = [nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 6 * 6, 10))


def _transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(16 * 64, 10))


# Small models, in which the host's share of a step is largest.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MLP": (lambda: nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), (64, 784)),
    "convolutions": (_convolutions, (64, 1, 28, 28)),
    "transformer": (_transformer, (8, 16, 64)),
}


def serve(name: str, device: str) -> None:
    """The child's side: takes `STEPS` steps for each line of input."""
    if device == "hpu":
        gaudi.enable()
    machine.prepare(torch.device("cpu"))
    torch.set_num_threads(1)  # or its idle threads would spin while the other contender runs
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # the same core for both, as cores differ in pace
    torch.manual_seed(0)
    make_model, shape = MODELS[name]
    model, inputs, labels = make_model().to(device), torch.randn(shape), torch.randint(10, shape[:1])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for _ in sys.stdin:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss: Any = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            if device == "hpu":
                core.mark_step()
        print(loss.item(), flush=True)


@contextmanager
def trainer(name: str, device: str) -> Iterator[Call]:
    command = [sys.executable, "-P", "-c", f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"]
    variables = settings.for_a_child(PT_HPU_AUTOLOAD="0")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, name, device], env=variables, **pipes) as child:

        def take_steps() -> float:
            assert child.stdin and child.stdout
            child.stdin.write(b"\n")
            return float(child.stdout.readline())

        take_steps()
        yield take_steps
