"""What is asked of `hpex_hidet.hpu`. Without a GPU the same checks run on the host."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpex_hidet import hpu
from hpex_hidet._bench import clocks
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._cli.demo.tiny_llama import EMULATED_SIZE, HPEX_HIDET, Size, TinyLlama
from hpex_hidet._runtime.isolation import Finding
from hpex_hidet.optimizers import FusedAdamW

SMOLLM2_135M = Size(layers=30, heads=9, kv_heads=3, head=64, mlp=1536, vocabulary=49152)
_POSITIONS, _LEAST_SPEEDUP = 512, 2.0
_BLOCK_BYTES = 64 << 20


@contextmanager
def really_captured() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*HPU graph")
        yield


def _small_model(place: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 8)).to(place)


@really_captured()
def cold_training_step(place: torch.device) -> Finding:
    model, batches = _small_model(place), torch.randn(4, 32, 64).to(place)
    eager, x, graph = copy.deepcopy(model), batches[0].clone(), hpu.HPUGraph()
    ours, theirs = (FusedAdamW(each.parameters(), lr=0.01) for each in (model, eager))

    def step(model: nn.Module, optimizer: FusedAdamW, x: Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with hpu.graph(graph):
        step(model, ours, x)
    for batch in batches[1:]:
        x.copy_(batch)
        graph.replay()
    for batch in batches:
        step(eager, theirs, batch)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    return Finding("passed")


@really_captured()
def cached_module(place: torch.device) -> Finding:
    eager = _small_model(place)
    model = hpu.ModuleCacher()(copy.deepcopy(eager))
    for first, second in torch.randn(3, 2, 32, 64, device=place):
        for each in (model, eager):
            (each(first) * each(second)).mean().backward()
    torch.testing.assert_close(*([param.grad for param in each.parameters()] for each in (model, eager)))
    return Finding("passed")


def streams_and_events(place: torch.device) -> Finding:
    """The producer is slow enough on a GPU that a consumer which did not wait would see zeros."""
    producer, consumer, start, end = hpu.Stream(), hpu.Stream(), hpu.Event(True), hpu.Event(True)
    size = 4096 if place.type == "cuda" else 64
    ones, product = torch.ones(size, size, device=place), torch.zeros(size, size, device=place)
    hpu.synchronize()
    with hpu.stream(producer):
        start.record()
        torch.mm(ones @ ones / size, ones, out=product)
        end.record()
    with hpu.stream(consumer):
        consumer.wait_event(end)
        least = product.min()
    consumer.synchronize()
    if least.item() != size or not end.query():
        return Finding("failed", "a stream did not wait for another's event")
    milliseconds = start.elapsed_time(end)
    return Finding("passed") if milliseconds > 0 else Finding("failed", f"two matmuls took {milliseconds} ms")


def memory_statistics(place: torch.device) -> Finding:
    hpu.reset_peak_memory_stats()
    before = hpu.memory_stats()
    block = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device=place)
    during = hpu.memory_stats()
    del block
    after = hpu.memory_stats()
    facts = {
        "InUse rises": abs(during["InUse"] - before["InUse"] - _BLOCK_BYTES) < _BLOCK_BYTES / 8,
        "InUse falls": abs(after["InUse"] - before["InUse"]) < _BLOCK_BYTES / 8,
        "MaxInUse stays": after["Limit"] >= after["MaxInUse"] >= during["InUse"],
    }
    if place.type == "cuda":  # the host's heap has no counts
        facts["MaxAllocSize sees the block"] = during["MaxAllocSize"] >= _BLOCK_BYTES
        facts |= {f"{key} counts": after[key] == before[key] + 1 for key in ("NumAllocs", "NumFrees")}
    untrue = [fact for fact, holds in facts.items() if not holds]
    return Finding("failed", f"untrue: {', '.join(untrue)}; got {after}") if untrue else Finding("passed")


class StaticDecoder(nn.Module):
    """Decodes as Gaudi programs do: the cache has its full length from the start, and the position is a tensor."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.llama: Any = TinyLlama(size, _POSITIONS)

    def forward(self, token: Tensor, position: Tensor, cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        llama, ops = self.llama, HPEX_HIDET
        x, cos, sin = llama.embedding(token), llama.cos[position], llama.sin[position]
        visible = torch.arange(_POSITIONS, device=token.device)[None] <= position
        for layer, (keys, values) in zip(llama.layers, cache, strict=True):
            attention = layer.attention
            heads = attention.qkv(layer.attention_norm(ops, x)).unflatten(-1, (-1, attention.head)).transpose(1, 2)
            q, k, v = heads.split(attention.head_counts, dim=1)
            keys.index_copy_(2, position, ops.rope(k, cos, sin))
            values.index_copy_(2, position, v)
            mixed = ops.attention(ops.rope(q, cos, sin), keys, values, visible, enable_gqa=True)
            x = x + attention.out(mixed.transpose(1, 2).flatten(2))
            gate, up = layer.gate_and_up(layer.mlp_norm(ops, x)).chunk(2, dim=-1)
            x = x + layer.down(nn.functional.silu(gate) * up)
        return llama.head(llama.norm(ops, x[:, -1]))


@really_captured()
@torch.no_grad()
def decode_times(size: Size, place: torch.device, seconds: float) -> tuple[float, float]:
    """The median seconds of an unwrapped and of a wrapped step, once they are seen to agree."""
    dtype = torch.bfloat16 if place.type == "cuda" else torch.float32
    with place:
        eager = StaticDecoder(size).to(dtype).eval()
        keys_and_values = torch.randn(size.layers, 2, 1, size.kv_heads, _POSITIONS, size.head, dtype=dtype)
        tokens, positions = torch.randint(size.vocabulary, (3, 1, 1)), torch.arange(_POSITIONS)[-3:, None]
    models = eager, hpu.wrap_in_hpu_graph(copy.copy(eager))
    caches = [[(keys.clone(), values.clone()) for keys, values in keys_and_values] for _ in models]
    for token, position in zip(tokens, positions, strict=True):
        calls = [partial(model, token, position, cache) for model, cache in zip(models, caches, strict=True)]
        torch.testing.assert_close(*(call() for call in calls))
    timings = race({"unwrapped": calls[:1], "wrapped": calls[1:]}, Rules(clocks.wall_time, seconds))
    return timings["unwrapped"].median, timings["wrapped"].median


def decode_step(place: torch.device) -> Finding:
    if place.type != "cuda":
        decode_times(EMULATED_SIZE, place, seconds=0)
        return Finding("passed", "rehearsal, no measurement")
    unwrapped, wrapped = decode_times(SMOLLM2_135M, place, seconds=2)
    detail = f"SmolLM2-135M bf16: {unwrapped * 1e3:.2f} ms unwrapped, {wrapped * 1e3:.2f} ms wrapped"
    return Finding(
        "passed" if unwrapped >= _LEAST_SPEEDUP * wrapped else "failed", f"{detail}, {unwrapped / wrapped:.1f}x"
    )
