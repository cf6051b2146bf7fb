"""What the tests of optimizers share."""

import copy
from functools import partial
from typing import NamedTuple

import torch

from hpex_hidet import optimizers
from hpex_hidet._ops.multi_tensor.cases import samples

FP8 = samples.FP8
MAKERS = {name: ours for name, (ours, _) in samples.OPTIMIZERS.items()} | {
    "FusedAdamW, fp32 moments": partial(optimizers.FusedAdamW, lr=0.1, moments_dtype=torch.float32),
    "FusedAdamW, fp8 moments": partial(optimizers.FusedAdamW, lr=0.1, moments_dtype=FP8),
}
SHAPES = (5, 7), (130,), (), (2, 3, 4)


def parameters(make, dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(make.normal(*shape, dtype=dtype)) for shape in shapes]


def twins(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def give_gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator, dtype=torch.float32).to(param)


def train(optimizer, params, seeds):
    for seed in seeds:
        give_gradients(params, seed)
        optimizer.step()


def snapshot(optimizer, params):
    return copy.deepcopy([[param.detach() for param in params], optimizer.state_dict()])


def assert_identical(ours, theirs):
    """The same structure, dtypes and bits."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        assert_identical(list(ours.values()), [theirs[key] for key in ours])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(*(t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in (ours, theirs)))
    else:
        assert ours == theirs


class Curve(NamedTuple):
    losses: torch.Tensor
    norms: torch.Tensor


def loss_curve(model, batches, optimizer_class, clipper_class, lr):
    params = list(model.parameters())
    optimizer, clipper, points = optimizer_class(params, lr=lr, weight_decay=0.1), clipper_class(params, 1.0), []
    for tokens in batches:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        points.append((loss.item(), clipper.clip_norm(params).item()))
        optimizer.step()
        optimizer.zero_grad()
    return Curve(*torch.tensor(points).T)
