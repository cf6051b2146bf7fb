"""Trains a Llama that is written in plain PyTorch. `torch.compile` puts hpex_hidet's kernels in it.

python examples/compile_llama.py --steps 100
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpex_hidet import compiler  # only for its report


class LlamaArgs(NamedTuple):
    vocab: int = 49152
    dim: int = 1024
    hidden: int = 2816
    layers: int = 12
    heads: int = 16
    kv_heads: int = 4
    max_tokens: int = 2048


class RMSNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * self.weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat((-second, first), dim=-1) * sin).type_as(x)


def repeat_kv(x: Tensor, times: int) -> Tensor:
    batch, heads, tokens, size = x.shape
    return x[:, :, None].expand(batch, heads, times, tokens, size).reshape(batch, heads * times, tokens, size)


class Attention(nn.Module):
    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.head_dim, self.group = args.dim // args.heads, args.heads // args.kv_heads
        self.wq = nn.Linear(args.dim, args.dim, bias=False)
        self.wk = nn.Linear(args.dim, args.kv_heads * self.head_dim, bias=False)
        self.wv = nn.Linear(args.dim, args.kv_heads * self.head_dim, bias=False)
        self.wo = nn.Linear(args.dim, args.dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        out = F.scaled_dot_product_attention(q, repeat_kv(k, self.group), repeat_kv(v, self.group), is_causal=True)
        return self.wo(out.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.gate = nn.Linear(args.dim, args.hidden, bias=False)
        self.up = nn.Linear(args.dim, args.hidden, bias=False)
        self.down = nn.Linear(args.hidden, args.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(args.dim), Attention(args)
        self.ffn_norm, self.feed_forward = RMSNorm(args.dim), FeedForward(args)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = x + self.attention(self.attention_norm(x), cos, sin)
        return h + self.feed_forward(self.ffn_norm(h))


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(args.vocab, args.dim)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.layers))
        self.norm = RMSNorm(args.dim)
        self.output = nn.Linear(args.dim, args.vocab, bias=False)
        head_dim = args.dim // args.heads
        frequencies = 10_000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.outer(torch.arange(args.max_tokens), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        length, h = tokens.shape[1], self.embeddings(tokens)
        for layer in self.layers:
            h = layer(h, self.cos[:length], self.sin[:length])
        logits = self.output(self.norm(h)).float()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--backend", default="hpex_hidet", choices=["hpex_hidet", "inductor", "eager"])
    parser.add_argument("--mode", default="default", choices=["default", "reduce-overhead", "max-autotune"])
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    args = LlamaArgs(vocab=256, dim=256, hidden=704, layers=2, heads=4, kv_heads=2, max_tokens=256)
    model = Llama(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    forward = torch.compile(model, backend=arguments.backend, mode=arguments.mode, disable=arguments.backend == "eager")

    text = torch.tensor(list(Path(__file__).read_bytes()), device=device)  # it learns its own source, byte by byte
    excerpts = text.unfold(0, args.max_tokens + 1, 1)
    for step in range(1, arguments.steps + 1):
        started, batch = time.perf_counter(), excerpts[torch.randint(len(excerpts), (4,))]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = forward(batch[:, :-1], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - started:.3f} s", flush=True)
    print(compiler.report())


if __name__ == "__main__":
    main()
