"""What is asked of the Transformer Engine's layers. Their kernels are checked tightly among the ops."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor, nn

from hpex_hidet import hpu
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops._core.comparison import compare
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.isolation import Finding
from hpex_hidet.experimental import transformer_engine as te
from tools.gpu_report.shim import really_captured

_TINY = 2.0**-14  # which rounds to zero in e4m3, unless the scales have followed it


class _SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = te.FusedAttention()

    def forward(self, x: Tensor) -> Tensor:
        return self.attend(x, x.flip(2), x.flip(3), None, True)


def _layer(name: str, place: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return te.Linear(64, 144, bias=False, device=place) if name == "Linear" else _SelfAttention().to(place)


def _batches(count: int, place: torch.device) -> Sequence[Tensor]:
    return Inputs(place).normal(count, 1, 2, 80, 64, scale=_TINY).unbind()


def _step(layer: nn.Module, x: Tensor, in_fp8: bool = True) -> list[Tensor]:
    """The output and every gradient. The output is its own gradient."""
    x = x.detach().requires_grad_()
    with te.fp8_autocast(enabled=in_fp8):
        y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())]


@contextmanager
def _host_never_waits(place: torch.device) -> Iterator[None]:
    if place.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _last_step(layer: nn.Module, place: torch.device, is_ours: bool) -> list[Tensor]:
    *earlier, x = _batches(3, place)
    for batch in earlier:  # the first sets the forward scales, and only then are there gradients to measure
        _step(layer, batch)
    with _host_never_waits(place) if is_ours else nullcontext():
        return _step(layer, x)


def follows_its_scales(name: str, place: torch.device) -> Finding:
    """By the rule of accuracy. Its plain PyTorch is the same FP8 layer, with every op's reference."""
    ours = _last_step(_layer(name, place), place, is_ours=True)
    with mock.patch.dict(os.environ, HPEX_HIDET_TORCH_OPS="all"), plans.override():
        plain = _last_step(_layer(name, place), place, is_ours=False)
        exact = _step(_layer(name, place), _batches(3, place)[-1], in_fp8=False)
    results = zip(ours, plain, exact, strict=True)
    comparisons = [compare(f"result {number}", *result) for number, result in enumerate(results)]
    is_right = all(result.any() for result in ours) and all(comparison.passed for comparison in comparisons)
    return Finding("passed" if is_right else "failed", "; ".join(map(str, comparisons)))


@really_captured()
def replays_in_a_graph(place: torch.device) -> Finding:
    """Scales must go on changing. It needs a new process, as it turns stochastic rounding off."""
    os.environ["PT_TE_FORCE_SR_BWD"] = "0"
    graphed, eager, (first, *later) = _layer("Linear", place), _layer("Linear", place), _batches(4, place)
    x, graph = first.clone(), hpu.HPUGraph()
    with hpu.graph(graph):
        results = _step(graphed, x)
    _step(eager, first)
    for number, batch in enumerate(later):
        x.copy_(batch * 3**number)
        graph.replay()
        torch.testing.assert_close(results, _step(eager, x), rtol=0, atol=0)
    return Finding("passed") if results[0].any() else Finding("failed", "the scales never changed")
