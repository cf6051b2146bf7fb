"""Models written by hand in plain PyTorch, each in a style of its own, for `torch.compile` to work on."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from hpex_hidet._bench.models.gpt import GPT, GPTConfig
from hpex_hidet._bench.models.llama import Llama, LlamaArgs
from hpex_hidet._bench.models.vit import ViT

Size = Literal["tiny", "small", "real"]
"""For tests, for timing a CPU, and for timing a GPU."""

Workload = tuple[nn.Module, tuple[Tensor, Tensor]]
"""A model, and a batch for which it returns the loss."""


def _text(vocabulary: int, batch: int, tokens: int) -> tuple[Tensor, Tensor]:
    return torch.randint(vocabulary, (batch, tokens)), torch.randint(vocabulary, (batch, tokens))


def gpt(size: Size) -> Workload:
    config, batch = {
        "tiny": (GPTConfig(vocab_size=96, block_size=24, n_layer=2, n_head=2, n_embd=64), 3),
        "small": (GPTConfig(vocab_size=8192, block_size=512, n_layer=3, n_head=6, n_embd=384), 2),
        "real": (GPTConfig(), 8),
    }[size]
    return GPT(config), _text(config.vocab_size, batch, config.block_size)


def llama(size: Size) -> Workload:
    args, batch = {
        "tiny": (LlamaArgs(vocab=96, dim=128, hidden=160, layers=2, heads=4, kv_heads=2, max_tokens=24), 3),
        "small": (LlamaArgs(vocab=8192, dim=384, hidden=1024, layers=3, heads=6, kv_heads=2, max_tokens=512), 2),
        "real": (LlamaArgs(), 4),
    }[size]
    return Llama(args), _text(args.vocab, batch, args.max_tokens)


def vit(size: Size) -> Workload:
    image, width, depth, heads, classes, batch = {
        "tiny": (48, 64, 2, 2, 10, 3),
        "small": (224, 384, 3, 6, 1000, 6),
        "real": (224, 768, 12, 12, 1000, 64),
    }[size]
    model = ViT(image=image, width=width, depth=depth, heads=heads, classes=classes)
    return model, (torch.randn(batch, 3, image, image), torch.randint(classes, (batch,)))


WORKLOADS: dict[str, Callable[[Size], Workload]] = {"GPT-2": gpt, "Llama": llama, "ViT": vit}
