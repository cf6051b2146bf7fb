"""A thousand training steps of changing sizes leave the process no larger than its warm-up did."""

import ctypes
import gc
import itertools
import json
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import run_python
from hpex_hidet import functional
from hpex_hidet._runtime import ledger, plans
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.kernels import apply_rotary_pos_emb, fbgemm
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW
from places import SUPPORT

pytestmark = pytest.mark.slow

WIDTH, HEADS, WORDS = 64, 2, 48
MOST_BATCH, SHORT, MOST_TOKENS, STEPS = 12, 20, 190, 1000
SMALLEST_ALLOCATION = 32  # of malloc, in bytes


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gains = nn.Parameter(torch.randn(WORDS * WIDTH)), nn.Parameter(torch.ones(2, WIDTH))
        self.qkv, self.head = te.Linear(WIDTH, 3 * WIDTH, device="cpu"), nn.Linear(WIDTH, WORDS)
        self.angles = torch.outer(torch.arange(MOST_TOKENS), 0.7 ** torch.arange(WIDTH // HEADS // 2)).repeat(1, 2)

    def forward(self, tokens):
        bags, angles = torch.arange(tokens.numel() + 1), self.angles[: tokens.shape[1]]
        x = fbgemm.split_embedding_codegen_lookup_function(
            self.table, [0], [0, WIDTH], WIDTH, tokens.flatten(), bags, 0
        )
        x = x.view(*tokens.shape, WIDTH)
        with te.fp8_autocast():
            heads = self.qkv(functional.rms_norm(x, (WIDTH,), self.gains[0]))
        q, k, v = heads.unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        q, k = (apply_rotary_pos_emb(each, angles.cos(), angles.sin()) for each in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return functional.softmax(self.head(functional.rms_norm(x + mixed, (WIDTH,), self.gains[1])), -1)


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Model()
        self.optimizer = FusedAdamW(self.model.parameters(), lr=3e-3)
        self.clipper = FusedClipNorm(self.model.parameters(), 1.0)

    def step(self, batch, length):
        """It learns to count."""
        tokens = (torch.randint(WORDS, (batch, 1)) + torch.arange(length)) % WORDS
        loss = -self.model(tokens).gather(-1, (tokens[..., None] + 1) % WORDS).log().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.clipper.clip_norm(self.model.parameters())
        self.optimizer.step()
        return loss.item()


class MallocInfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def heap_bytes():
    (mallinfo2 := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    words = mallinfo2().words
    return words[4] + words[7]  # mapped, and in use in the arenas


def footprint():
    """Without the shortcuts, which come and go: their table is emptied whenever it is full."""
    plans.shortcuts.clear()
    gc.collect()
    return {
        "heap bytes": heap_bytes(),
        "Python's blocks": sys.getallocatedblocks(),
        "threads": len([*Path("/proc/self/task").iterdir()]),
        "files": len([*Path("/proc/self/fd").iterdir()]),
        "programs": sum(count for (column, _), count in ledger.read().items() if column in ("loads", "compilations")),
    }


def train(leaks):
    """Prints the growth. No two steps have the same sizes. The warm-up is long enough to fill the memos of layouts."""
    trainer, kept = Trainer(), []
    sizes = [*itertools.product(range(1, MOST_BATCH + 1), range(SHORT, MOST_TOKENS + 1))]
    random.Random(0).shuffle(sizes)
    losses = [trainer.step(*size) for size in [*itertools.product((1, MOST_BATCH), range(1, SHORT)), *sizes[STEPS:]]]
    before, most_shortcuts = footprint(), 0
    for size in sizes[:STEPS]:
        losses[-1], most_shortcuts = trainer.step(*size), max(most_shortcuts, len(plans.shortcuts))
        if leaks:
            kept.append(torch.empty(1))
    growth = {name: now - before[name] for name, now in footprint().items()}
    assert losses[-1] < losses[0] / 10
    assert most_shortcuts <= 4096
    print(json.dumps(growth))


def growth(leaks):
    code = f"import test_long_run; test_long_run.train({leaks})"
    return json.loads(run_python(code, PYTHONPATH=f"{Path(__file__).parent}:{SUPPORT}").stdout)


def test_nothing_grows():
    found = growth(leaks=False)
    assert (found["threads"], found["files"], found["programs"]) == (0, 0, 0)
    assert found["heap bytes"] < SMALLEST_ALLOCATION * STEPS
    assert found["Python's blocks"] < STEPS


def test_the_measure_sees_a_leak_of_one_number_a_step():
    found = growth(leaks=True)
    assert found["heap bytes"] >= SMALLEST_ALLOCATION * STEPS
    assert found["Python's blocks"] >= STEPS
