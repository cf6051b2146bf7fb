"""Whole models that were written with no knowledge of our ops."""

import copy
import re
import runpy
import sys

import pytest
import torch

from helpers import quick_first, recorded
from hpex_hidet._bench import compiled, suites
from hpex_hidet._bench.models import WORKLOADS
from hpex_hidet._runtime import card, events
from places import ROOT

# Each norm, attention, gate and loss comes apart into at least one of these, in both of its passes.
_SIGNS = re.compile("sqrt|var|mean|norm|pow|exp(?!and)|log(?!ical)|max|attention|bmm|tanh|erf|sigmoid|gelu|silu|nll")


def is_ours_to_do(op):
    return getattr(op, "namespace", "") in ("aten", "prims") and _SIGNS.search(op._opname)


def train(model, forward, batch):
    """The losses of three steps, and the last one's gradients."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss := forward(*batch))
        loss.backward()
        optimizer.step()
    return {"losses": torch.stack(losses).detach()} | {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("name", quick_first(WORKLOADS))
def test_a_model_trains_as_in_eager_mode_on_our_kernels(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = WORKLOADS[name]("tiny")
    for parameter in model.to(card.device()).parameters():  # or every norm's weight would be 1, and its bias 0
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    batch, ops = [tensor.to(card.device()) for tensor in batch], []
    expected = train(eager := copy.deepcopy(model), eager, batch)

    options = {"post_grad_custom_pre_pass": lambda graph: ops.extend(node.target for node in graph.nodes)}
    with recorded(events.Launched) as launches:
        results = train(model, torch.compile(model, backend="hpex_hidet", options=options, fullgraph=True), batch)
    for key, wanted in expected.items():
        assert (results[key] - wanted).abs().max() <= 2e-5 * wanted.abs().max(), key
    assert ops and not [op for op in ops if is_ours_to_do(op)]
    kernels = " ".join({launch.build.kernel.name for launch in launches})
    for family in ("rms_norm", "attention", "activation", "cross_entropy", *["rope"] * (name == "Llama")):
        assert family in kernels


@pytest.mark.slow
def test_the_bench_times_what_agrees_with_eager_mode(monkeypatch):
    def broken(module, inputs):
        return lambda *inputs: [2 * result for result in module(*inputs)]

    monkeypatch.setattr(compiled, "WORKLOADS", {"GPT-2": lambda size: WORKLOADS["GPT-2"]("tiny")})
    monkeypatch.setattr(compiled, "resnet50", lambda: torch.nn.Conv2d(3, 4, 16, 16))
    monkeypatch.setattr(compiled, "_RULES", compiled.Rules(compiled.clocks.wall_time, seconds=0))
    results = [job() for job in suites.jobs("compiled", torch.device("cpu"))]
    assert [(result.failure, list(result.peers)) for result in results] == [(None, ["eager", "Inductor"])] * 2

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, backend, **more: compile(model, backend=broken))
    assert all("off by 1.0e+00" in job().failure for job in suites.jobs("compiled", torch.device("cpu")))


@pytest.mark.slow
def test_the_example_learns_and_says_what_was_replaced(monkeypatch, capsys):
    torch.compiler.reset()
    monkeypatch.setattr(sys, "argv", ["compile_llama.py", "--steps", "20"])
    runpy.run_path(str(ROOT / "examples" / "compile_llama.py"), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[-1] < 0.7 * losses[0] and re.search(r"attention .* replaced", printed)
