"""What the tests of HPU graphs share."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from hpex_hidet import hpu
from hpex_hidet.hpu.graphs import _state
from stand_in_graphs import cuda_graphs

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
needs_no_gpu = pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU")


@pytest.fixture(params=["real"] if HAS_GPU else ["real", "stand-in"])
def device(request):
    """Runs the test on the card, and without a GPU also through the code for CUDA."""
    torch.manual_seed(0)
    with cuda_graphs() if request.param == "stand-in" else nullcontext():
        yield DEVICE


def normal(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Runs(_state.Unwatched):
    """Counts how often Python runs a function, where no graph looks for side effects."""

    def __init__(self):
        self.count = 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.25))
        self.head, self.scale, self.runs = nn.Linear(16, 4), 1.0, Runs()
        self.to(DEVICE)

    def forward(self, x, shift=0):
        self.runs.count += 1
        return self.head(self.body(x)) * self.scale + shift


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.runs, self.weight = function, Runs(), nn.Parameter(normal(4, 4))

    def forward(self, *args, **kwargs):
        self.runs.count += 1
        return self.function(self, *args, **kwargs)


def pair(model, wrap=hpu.wrap_in_hpu_graph, **options):
    eager = copy.deepcopy(model)
    return wrap(model, **options), eager


def seeded(function, *args, seed=1, **kwargs):
    torch.manual_seed(seed)
    return function(*args, **kwargs)


def gradients(model):
    return [param.grad for param in model.parameters()]


def assert_trains_alike(model, eager, loss, steps=3):
    for step in range(steps):
        for each in (model, eager):
            seeded(loss, each, seed=step).backward()
        for got, expected in zip(gradients(model), gradients(eager), strict=True):
            assert (got is None) == (expected is None)
            if got is not None:
                torch.testing.assert_close(got, expected)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


def cached(model, **options):
    return hpu.ModuleCacher()(model, **options)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.cpu().numpy() * 2).to(grad.device)
