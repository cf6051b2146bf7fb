"""What is asked of the ops themselves. Samples hold lambdas, so a child process is given their numbers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import Kernel
from hpex_hidet._cases.accuracy import outputs_start_as_nan
from hpex_hidet._cases.case import Inputs, Sample, differentiable_part, tensors_of
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli.check import check_sample
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.isolation import Finding
from hpex_hidet.kernels import FusedSDPA


def _as_bytes(result: Any) -> Tensor:
    return torch.cat([output.detach().contiguous().view(-1).view(torch.uint8) for output in tensors_of(result)])


def results(sample: Sample, arguments: Sequence[Any]) -> list[Tensor]:
    """The outputs and then the gradients. The output is its own gradient."""
    leaves = [value.detach().requires_grad_() if i in sample.gradients else value for i, value in enumerate(arguments)]
    outputs = tensors_of(sample.function(*leaves))
    if sample.gradients:
        output = differentiable_part(outputs)
        outputs += torch.autograd.grad(output, [leaves[i] for i in sample.gradients], output.detach())
    return [output.detach() for output in outputs]


def _unequal_repeats(sample: Sample, repeats: int, place: torch.device) -> int:
    """The emulator cannot see a missing fence. On a GPU one shows as bits that change from run to run."""
    arguments = sample.arguments(Inputs(place))
    with outputs_start_as_nan():  # in deterministic mode, as only there must the bits repeat
        first = _as_bytes(results(sample, arguments))
        return sum(not torch.equal(first, _as_bytes(results(sample, arguments))) for _ in range(repeats - 1))


def check_schedule(op: str, number: int, rank: int, repeats: int, place: torch.device) -> Finding:
    """Checks a sample with each kernel's schedule `rank`, or its last. The data is the size of the largest space."""
    sample, sizes, chosen = ALL_CASES[op].samples[number], [0], []

    def choose(kernel: Kernel[Any, Any], space: Sequence[Any]) -> Any:
        sizes.append(len(space))
        chosen.append(space[min(rank, len(space) - 1)])
        return chosen[-1]

    with plans.override(chooser=choose):
        finding = check_sample(sample, place)
        if finding.status == "passed" and (unequal := _unequal_repeats(sample, repeats, place)):
            finding = Finding("failed", f"{unequal} of {repeats} runs gave other bits than the first")
    return Finding(finding.status, "; ".join([finding.detail, *dict.fromkeys(map(str, chosen))]), max(sizes))


def replays_in_a_graph(op: str, place: torch.device) -> Finding:
    sample, graph = ALL_CASES[op].simplest, torch.cuda.CUDAGraph()
    captured, changed = sample.arguments(Inputs(place)), sample.arguments(Inputs(place, seed=1))
    expected = sample.function(*changed)
    with torch.cuda.graph(graph):
        output = sample.function(*captured)
    for old, new in zip(captured, changed, strict=True):
        if isinstance(old, Tensor):
            old.copy_(new)
    graph.replay()
    is_same = torch.equal(_as_bytes(output), _as_bytes(expected))
    return Finding("passed") if is_same else Finding("failed", "the replay differs from a call")


def dropout_replays_in_a_graph(place: torch.device) -> Finding:
    """With an identity matrix for values, the output is the dropped weights, which also give their gradient."""
    q, k, grad = Inputs(place).normal(3, 1, 2, 64, 64)
    graph, masks = torch.cuda.CUDAGraph(), []

    def train() -> tuple[Tensor, Tensor]:
        v = torch.eye(64, device=place).repeat(1, 2, 1, 1).requires_grad_()
        weights = FusedSDPA.apply(q, k, v, None, 0.1)
        return weights.detach(), torch.autograd.grad(weights, v, grad)[0]

    train()
    with torch.cuda.graph(graph):
        weights, dv = train()
    for _ in range(2):
        graph.replay()
        if not torch.allclose(dv.double(), weights.double().mT @ grad.double(), atol=1e-5):
            return Finding("failed", "the backward pass dropped other weights than the forward pass")
        masks.append(weights == 0)
    return Finding("failed", "two replays dropped the same weights") if torch.equal(*masks) else Finding("passed")


def compiles_whole(backend: str, place: torch.device) -> Finding:
    """RMSNorm, forward and backward, between ops that the compiler generates."""
    sample = ALL_CASES["rms_norm"].simplest
    function = torch.compile(lambda x, gamma: -sample.function(2 * x, gamma), backend=backend, fullgraph=True)
    whole = dataclasses.replace(sample, function=function, reference=lambda x, gamma: -sample.reference(2 * x, gamma))
    return check_sample(whole, place)
