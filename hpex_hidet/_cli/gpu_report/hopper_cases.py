"""The calls on which the schedules for sm_90a are checked and timed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from _hpex_kernels.moe.problem import Sizes
from hpex_hidet._cases import ALL_CASES, attention, attention_peers, attention_training, fp8_gemm
from hpex_hidet._cases.attention import Shape
from hpex_hidet._cases.case import DTYPES, Benchmark, Inputs, Sample
from hpex_hidet._cases.moe import samples as moe

fp32, bf16, fp16 = DTYPES
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2

_BATCH_TOKENS, _CHANNELS = 16384, 2048


class Family(NamedTuple):
    kernel: str
    small: Sequence[Sample]
    """The simplest first."""
    large: Sequence[Sample]
    """With more tiles than an H100 has multiprocessors, so that persistent blocks go round."""
    benchmarks: Callable[[torch.device], Sequence[Benchmark]]


def _expanded(sample: Sample, words: str, axes: dict[int, int]) -> Sample:
    """Gives one axis of some arguments a stride of 0, which only the real driver can say that it takes in a TMA map."""

    def arguments(make: Inputs) -> list[Any]:
        given = sample.arguments(make)
        return [x.narrow(axes[i], 0, 1).expand_as(x) if i in axes else x for i, x in enumerate(given)]

    return replace(sample, label=f"{sample.label}, {words}", arguments=arguments)


def _with_spans() -> tuple[list[Sample], list[Sample]]:
    """Small and large. Their first steps start before key 0 or hold keys out of sight, and some tiles see nothing."""
    sample, padded = attention_training.sample, attention_training.padded_sample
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


def _attention(kernel: str, sample: Callable[..., Sample], wide: Sequence[Shape], timed: Any) -> Family:
    batched = sample(Shape(2, 4, 2, 140, 200, 64), bf16)
    small = [
        sample(Shape(1, 1, 1, 64, 64, 64), bf16),
        sample(Shape(1, 4, 2, 300, 420, 128), bf16, causal=True),
        sample(Shape(1, 3, 1, 260, 199, 40, 56), fp16, causal=True),
        _expanded(batched, "one batch's keys and values", {1: 0, 2: 0}),
        _expanded(batched, "one head's queries and one token's values", {0: 1, 2: 2}),
    ]
    large = [
        sample(Shape(2, 16, 4, 1100, 1300, head), bf16, causal=causal)
        for head, causal in itertools.product((64, 128), (False, True))
    ]
    large += [sample(shape, fp16, causal=True) for shape in wide]
    for samples, more in zip((small, large), _with_spans(), strict=True):
        samples += [replace(each, gradients=batched.gradients) for each in more]
    return Family(kernel, small, large, timed)


def _attention_benchmarks(trains: bool, device: torch.device) -> list[Benchmark]:
    """The reference is torch's own kernel, as the scores of 16k tokens would fill the GPU."""

    def passes(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return attention_training._both_passes(attend) if trains else attend

    def peers(device: torch.device) -> attention_peers.Peers:
        return {name: passes(peer) for name, peer in attention_peers.for_prompts(device).items()}

    group, benchmarks = "Attention forward and backward" if trains else "Attention forward", []
    for tokens, head, causal in itertools.product((4096, 1024, 16384), (128, 64), (True, False)):
        heads = _CHANNELS // head
        sample = attention.sample(Shape(_BATCH_TOKENS // tokens, heads, heads, tokens, tokens, head), bf16, "", causal)
        sample = replace(sample, function=passes(sample.function), reference=passes(scaled_dot_product_attention))
        flops = (7 if trains else 2) * _BATCH_TOKENS * tokens * _CHANNELS * (1 if causal else 2)
        benchmarks.append(Benchmark(group, sample, peers, flops=flops))
    return [*benchmarks, _padded_benchmark(group, passes, 7 if trains else 2)]


def _padded_benchmark(group: str, passes: Callable[..., Any], products: int) -> Benchmark:
    shape = Shape(8, 16, 16, 2048, 2048, 128)
    sample, lengths = attention_training.padded_sample(shape, bf16, "right"), attention_training._falling(shape)
    sample = replace(sample, function=passes(sample.function), reference=passes(sample.reference), gradients=())

    def peers(device: torch.device) -> attention_peers.Peers:
        return {name: passes(peer) for name, peer in attention_peers.for_padded(lengths, device).items()}

    return Benchmark(group, sample, peers, flops=products * _CHANNELS * sum(length**2 for length in lengths))


def _compute_bound(op: str, device: torch.device) -> list[Benchmark]:
    return [case for case in ALL_CASES[op].benchmarks(device) if case.flops and "fp32" not in case.sample.label]


_GEMM = fp8_gemm.sample((200, 528, 264), scales="row and column", has_bias=True)
_MIXTURE = moe.sample(Sizes(150, 2, 3, 136, 200), bf16)

FAMILIES = {
    "attention forward": _attention(
        "attention",
        attention.sample,
        [Shape(2, 16, 16, 600, 700, 256), Shape(2, 16, 16, 600, 700, 192, 128)],
        partial(_attention_benchmarks, False),
    ),
    "attention backward": _attention(
        "attention_backward", attention_training.sample, [], partial(_attention_benchmarks, True)
    ),
    "FP8 GEMM": Family(
        "fp8_gemm",
        [
            fp8_gemm.sample((64, 128, 64)),
            _GEMM,
            fp8_gemm.sample((40, 4208, 56), name="split"),
            fp8_gemm.sample((70, 144, 48), "NT", (e5m2, e4m3), fp32, batches=((2, 1), (3,)), accumulate=True),
            _expanded(_GEMM, "one row of each operand", {0: 0, 2: 0}),
        ],
        [
            fp8_gemm.sample((2100, 1040, 4104), has_bias=True),
            fp8_gemm.sample((2100, 8192, 4104), "NT", (e4m3, e5m2), fp32, scales="row and column", accumulate=True),
        ],
        partial(_compute_bound, "fp8_gemm"),
    ),
    "grouped GEMM": Family(
        "moe",
        [
            _MIXTURE,
            moe.sample(Sizes(150, 3, 2, 48, 88), fp16, "relu", permuted=False, fused=True),
            _expanded(_MIXTURE, "one token and one expert's weights", {0: 0, 3: 0, 4: 0, 5: 0}),
        ],
        [moe.sample(Sizes(3000, 2, 8, 1032, 1400), bf16), moe.sample(Sizes(2000, 8, 64, 512, 264), bf16, fused=True)],
        partial(_compute_bound, "moe"),
    ),
}
