"""The calls on which attention's schedules for sm_90a are checked and timed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hpex_hidet._cases.case import DTYPES, Benchmark, Hopper, Sample
from hpex_hidet._ops.attention.cases import forward, training
from hpex_hidet._ops.attention.cases import peers as attention_peers
from hpex_hidet._ops.attention.cases.forward import Shape

_, bf16, fp16 = DTYPES

_BATCH_TOKENS, _CHANNELS = 16384, 2048


def _with_spans() -> tuple[list[Sample], list[Sample]]:
    """Small and large. Their first steps start before key 0 or hold keys out of sight, and some tiles see nothing."""
    sample, padded = training.sample, training.padded_sample
    small = [
        sample(Shape(1, 2, 1, 420, 420, 64), bf16, causal=True, cu_seqlens=[0, 1, 140, 140, 391, 420]),
        padded(Shape(3, 1, 1, 330, 330, 64), bf16, "left"),
    ]
    large = [
        sample(Shape(2, 16, 4, 1300, 1300, 128), bf16, causal=True, sliding_window=500),
        sample(Shape(2, 16, 4, 1300, 1300, 64), bf16, sliding_window=300),
        sample(Shape(2, 16, 4, 1300, 1300, 128), bf16, causal=True, cu_seqlens=[0, 3, 500, 512, 1111, 1300]),
        padded(Shape(4, 16, 4, 1100, 1100, 128), bf16, "right", causal=False),
    ]
    return small, large


def _cases(title: str, kernel: str, sample: Callable[..., Sample], wide: Sequence[Shape], timed: Any) -> Hopper:
    batched = sample(Shape(2, 4, 2, 140, 200, 64), bf16)
    small = [
        sample(Shape(1, 1, 1, 64, 64, 64), bf16),
        sample(Shape(1, 4, 2, 300, 420, 128), bf16, causal=True),
        sample(Shape(1, 3, 1, 260, 199, 40, 56), fp16, causal=True),
        batched.expanded("one batch's keys and values", {1: 0, 2: 0}),
        batched.expanded("one head's queries and one token's values", {0: 1, 2: 2}),
    ]
    large = [
        sample(Shape(2, 16, 4, 1100, 1300, head), bf16, causal=causal)
        for head, causal in itertools.product((64, 128), (False, True))
    ]
    large += [sample(shape, fp16, causal=True) for shape in wide]
    for samples, more in zip((small, large), _with_spans(), strict=True):
        samples += [replace(each, gradients=batched.gradients) for each in more]
    return Hopper(title, kernel, small, large, timed)


def _benchmarks(trains: bool, device: torch.device) -> list[Benchmark]:
    """The reference is torch's own kernel, as the scores of 16k tokens would fill the GPU."""

    def passes(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return training.with_backward(attend) if trains else attend

    def peers(device: torch.device) -> attention_peers.Peers:
        return {name: passes(peer) for name, peer in attention_peers.for_prompts(device).items()}

    group, benchmarks = "Attention forward and backward" if trains else "Attention forward", []
    for tokens, head, causal in itertools.product((4096, 1024, 16384), (128, 64), (True, False)):
        heads = _CHANNELS // head
        sample = forward.sample(Shape(_BATCH_TOKENS // tokens, heads, heads, tokens, tokens, head), bf16, "", causal)
        sample = replace(sample, function=passes(sample.function), reference=passes(scaled_dot_product_attention))
        flops = (7 if trains else 2) * _BATCH_TOKENS * tokens * _CHANNELS * (1 if causal else 2)
        benchmarks.append(Benchmark(group, sample, peers, flops=flops))
    return [*benchmarks, _padded_benchmark(group, passes, 7 if trains else 2)]


def _padded_benchmark(group: str, passes: Callable[..., Any], products: int) -> Benchmark:
    shape = Shape(8, 16, 16, 2048, 2048, 128)
    sample, lengths = training.padded_sample(shape, bf16, "right"), training.falling(shape)
    sample = replace(sample, function=passes(sample.function), reference=passes(sample.reference), gradients=())

    def peers(device: torch.device) -> attention_peers.Peers:
        return {name: passes(peer) for name, peer in attention_peers.for_padded(lengths, device).items()}

    return Benchmark(group, sample, peers, flops=products * _CHANNELS * sum(length**2 for length in lengths))


_WIDE = Shape(2, 16, 16, 600, 700, 256), Shape(2, 16, 16, 600, 700, 192, 128)
FORWARD = _cases("attention forward", "attention", forward.sample, _WIDE, partial(_benchmarks, False))
BACKWARD = _cases("attention backward", "attention_backward", training.sample, (), partial(_benchmarks, True))
