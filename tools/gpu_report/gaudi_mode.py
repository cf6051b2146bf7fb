"""What is asked of Gaudi mode. It cannot be turned off, so each check needs a new process."""

import os
import re
import socket
import sys

import torch

from hpex_hidet import functional, gaudi
from hpex_hidet._runtime import events
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report import programs

SCRIPTS = ("mnist.py", "resnet.py", "bert.py", "ddp.py")


def reaches_the_card(place: torch.device) -> Finding:
    """A tensor sent to "hpu" gets our CUDA kernels, both eagerly and under `hpu_backend`."""
    gaudi.enable()
    x = torch.randn(8, 512)
    expected, launches = -torch.nn.functional.rms_norm(2 * x, (512,)), list[events.Event]()

    def function(x: torch.Tensor) -> torch.Tensor:
        return -functional.rms_norm(2 * x, (512,))

    with events.subscribe(launches.append):
        for form in (function, torch.compile(function, backend="hpu_backend", fullgraph=True)):
            torch.testing.assert_close(form(x.to("hpu")).cpu(), expected)
    kinds = [launch.build.target.kind for launch in launches if isinstance(launch, events.Launched)]
    is_right = kinds == ["cuda" if place.type == "cuda" else "emulator"] * 2
    return Finding("passed") if is_right else Finding("failed", f"the two calls launched on {kinds}")


def _torchrun(place: torch.device) -> list[str]:
    """Each rank needs a GPU of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = min(torch.cuda.device_count(), 2) if place.type == "cuda" else 1
    return [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        f"--nproc-per-node={ranks}",
    ]


def trains(script: str, seconds: float, place: torch.device) -> Finding:
    launcher = _torchrun(place) if script == "ddp.py" else []
    command = [sys.executable, "-m", "hpex_hidet", "run", *launcher, os.fspath(programs.EXAMPLES / "gaudi" / script)]
    # A whole training run would take the emulator too long, so a rehearsal has the CPU's kernels.
    variables = {"HPEX_HIDET_BACKEND": "auto"} | ({} if place.type == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})
    finding = programs.run(command, seconds, variables | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"})
    if finding.status != "passed":
        return Finding(finding.status, finding.detail)
    if fault := re.search(r".*(goes without its patch|different weights).*", finding.data):
        return Finding("failed", fault[0])
    first, *_, last = map(float, re.findall(r"loss (\S+)", finding.data))
    return Finding("passed" if last < first / 4 else "failed", f"the loss goes from {first:g} to {last:g}")
