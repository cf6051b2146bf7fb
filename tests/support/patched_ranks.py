"""On each of two ranks, a patched model under DDP and FSDP2 against the stock model under the same."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from families import TOKENS, tiny
from hpex_hidet.integrations.transformers import patch, report, unpatch


def sharded(model, units=(), **options):
    for unit in (*model.model.layers, *(model.get_submodule(name) for name in units), model):
        fully_shard(unit, **options)
    return model


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP that looks for unused weights": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "FSDP2": sharded,
    "FSDP2 that frees the root": lambda model: sharded(model, reshard_after_forward=True),
    "FSDP2 with more units": lambda model: sharded(model, ["lm_head", "model.norm"]),
}


def train(model):
    optimizer, tokens, seen = torch.optim.SGD(model.parameters(), lr=0.1), TOKENS.roll(dist.get_rank(), 1), []
    for step in range(3):
        output = model(tokens, labels=tokens, use_cache=False)
        (output.loss + (output.logits.square().mean() if step == 1 else 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [output.loss.detach(), output.logits.detach()]
    return seen


def assert_alike(name, model, expected):
    torch.testing.assert_close(train(model), expected, rtol=1e-3, atol=1e-4, msg=lambda text: f"{name}: {text}")


dist.init_process_group("gloo")
for family in ("llama", "mixtral"):
    stock = tiny(family, "sdpa")
    for name, wrap in WRAPPERS.items():
        expected = train(wrap(copy.deepcopy(stock)))
        assert_alike(name, model := wrap(patch(copy.deepcopy(stock))), expected)
        assert all(entry.why_left for entry in report(unpatch(model)))
        assert_alike(f"{name}, patched afterwards", patch(wrap(copy.deepcopy(stock))), expected)
print("passed")
dist.destroy_process_group()
