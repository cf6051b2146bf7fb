"""Attention with gradients, dropout and rules of position. The references spell each rule out as a dense mask."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Inputs, Sample
from hpex_hidet._ops.attention import reference
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import peers as attention_peers
from hpex_hidet._ops.attention.cases.forward import Shape, plain
from hpex_hidet._ops.attention.cases.peers import Peers
from hpex_hidet.kernels import FusedSDPA, PySDPA

fp32, bf16, fp16 = DTYPES
QKV = (0, 1, 2)


def seeded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every call draws the same dropout mask."""

    def call(q: Tensor, *arguments: Any, **keywords: Any) -> Any:
        with torch.random.fork_rng([q.device] if q.is_cuda else []):
            torch.manual_seed(7)
            return function(q, *arguments, **keywords)

    return call


def _restricted(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype is torch.bool else mask.where(visible, -torch.inf)


def plain_with_rules(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *rest: Any,
    sliding_window: int | None = None,
    cu_seqlens: Tensor | None = None,
    **extensions: Any,
) -> Tensor:
    query, key = torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)
    if sliding_window is not None:
        mask = _restricted(mask, (query - key).abs() < sliding_window)
    if cu_seqlens is not None:
        sequence = (torch.atleast_2d(cu_seqlens).to(q.device)[:, None, None] <= query).sum(-1)
        mask = _restricted(mask, sequence[..., None] == sequence[..., None, :])
    return plain(q, k, v, mask, *rest, **extensions)


def sample(
    shape: Shape,
    dtype: torch.dtype,
    mask: str = "",
    causal: bool = False,
    dropout_p: float = 0.0,
    mask_gradient: bool = False,
    name: str = "",
    **rules: Any,
) -> Sample:
    """`rules` are the keywords of `functional.scaled_dot_product_attention`, with a list for `cu_seqlens`."""
    base = attention.sample(shape, dtype, mask, causal, name)
    label = base.label + f" dropout {dropout_p}" * bool(dropout_p) + " with its gradient" * mask_gradient
    label += "".join(f" {rule} {value}" for rule, value in rules.items())
    if "cu_seqlens" in rules:
        rules["cu_seqlens"] = torch.tensor(rules["cu_seqlens"])
    ours: Callable[..., Tensor] = partial(functional.scaled_dot_product_attention, enable_gqa=True, **rules)
    exact: Callable[..., Tensor] = partial(plain_with_rules, **rules)
    if dropout_p:
        ours, exact = seeded(ours), seeded(exact)
    gradients = (*QKV, 3) if mask_gradient else QKV
    return Sample(label, ours, exact, lambda make: (*base.arguments(make)[:4], dropout_p, causal), gradients)


def with_sinks(case: Sample, heads: int, trains: bool = True) -> Sample:
    """They are the last argument, and as large as the best scores."""

    def taking_sinks(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *arguments: attend(*arguments[:-1], sinks=arguments[-1])

    def arguments(make: Inputs) -> tuple[Any, ...]:
        others = case.arguments(make)
        return *others, make.normal(heads, dtype=others[0].dtype, scale=2) + 3

    ours, exact = taking_sinks(case.function), taking_sinks(case.reference)
    return Sample(f"{case.label} with sinks", ours, exact, arguments, (*case.gradients, 6) if trains else ())


def falling(shape: Shape) -> list[int]:
    return [shape.keys - sequence * shape.keys // shape.batch for sequence in range(shape.batch)]


def _real_tokens(lengths: Tensor, tokens: int, side: str) -> Tensor:
    real = torch.arange(tokens, device=lengths.device) < lengths[:, None]
    return real.flip(-1) if side == "left" else real


def padded_sample(shape: Shape, dtype: torch.dtype, side: str, causal: bool = True, name: str = "") -> Sample:
    """`valid_seq_len` falls evenly from the full length. Its argument is the last, so that peers can take it too."""
    base = attention.sample(shape, dtype, "", causal, name)

    def arguments(make: Inputs) -> tuple[Any, ...]:
        return *base.arguments(make), torch.tensor(falling(shape), dtype=torch.int32, device=make.device)

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: None, dropout_p: float, causal: bool, lengths: Tensor) -> Tensor:
        return FusedSDPA.apply(q, k, v, mask, dropout_p, causal, None, "None", None, lengths, side)

    def exact(q: Tensor, k: Tensor, v: Tensor, mask: None, dropout_p: float, causal: bool, lengths: Tensor) -> Tensor:
        real = _real_tokens(lengths, shape.keys, side)[:, None]
        return plain(q, k, v, real[..., None] & real[..., None, :], dropout_p, causal)

    return Sample(f"{base.label} padded on the {side}", ours, exact, arguments, QKV)


def probabilities_sample(shape: Shape, dtype: torch.dtype, mask: str = "", causal: bool = False) -> Sample:
    base = attention.sample(shape, dtype, mask, causal, "probabilities")

    def ours(*arguments: Any) -> Tensor:
        return FusedSDPA.apply(*arguments, None, "None", None, None, "left", False, True)[1]

    def exact(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool) -> Tensor:
        return reference.probabilities(q, k, mask, None, causal, shape.head**-0.5).to(q.dtype)

    return replace(base, function=ours, reference=exact)


SAMPLES = [
    *(sample(Shape(2, 4, 2, 150, 150, 64), dtype, causal=True) for dtype in DTYPES),
    sample(Shape(1, 2, 2, 77, 333, 128), bf16, dropout_p=0.3),
    sample(Shape(2, 3, 1, 40, 130, 64), bf16, "padding", causal=True),
    sample(Shape(2, 2, 2, 45, 71, 80, 48), fp16, "scattered", dropout_p=0.1),
    sample(Shape(2, 2, 1, 33, 70, 32), fp32, "lowest"),
    sample(Shape(2, 2, 1, 33, 70, 256), bf16, "lowest"),
    sample(Shape(2, 2, 2, 35, 67, 19, 7), fp32, "bias", dropout_p=0.5, mask_gradient=True),
    sample(Shape(1, 1, 1, 20, 50, 512), fp16),
    sample(Shape(1, 2, 1, 300, 300, 64), bf16, causal=True, sliding_window=70),
    sample(Shape(1, 2, 2, 290, 290, 64), bf16, causal=True, cu_seqlens=[0, 1, 140, 140, 261, 290]),
    with_sinks(sample(Shape(2, 8, 2, 70, 70, 64), bf16, causal=True, sliding_window=40, softcap=4.0), 8),
    with_sinks(sample(Shape(2, 8, 2, 1, 300, 64), bf16, softcap=4.0), 8, trains=False),
    padded_sample(Shape(3, 2, 1, 200, 200, 64), bf16, "left"),
    padded_sample(Shape(3, 2, 1, 200, 200, 64), bf16, "right", causal=False),
    probabilities_sample(Shape(2, 2, 1, 140, 171, 64), bf16, "scattered", causal=True),
    *(replace(case, gradients=QKV) for case in attention.SAMPLES[-3:]),
    Sample(
        "PySDPA",
        lambda *qkv: PySDPA.apply(*qkv, True),
        partial(plain, causal=True),
        lambda make: [make.normal(1, 2, 9, 64) for _ in "qkv"],
        QKV,
    ),
]


def _bad(label: str, error: type[Exception], message: str, function: Callable[..., Any], keys: int = 5) -> BadCall:
    return BadCall(
        label, function, lambda make: [make.normal(2, 4, tokens, 8) for tokens in (5, keys, keys)], error, message
    )


def _lengths(lengths: Any, side: str = "left") -> Callable[..., Any]:
    return lambda *qkv: FusedSDPA.apply(*qkv, None, 0.0, True, None, "None", None, lengths, side)


def _with(**keywords: Any) -> Callable[..., Any]:
    return partial(functional.scaled_dot_product_attention, **keywords)


BAD_CALLS = [
    _bad("lengths in a list", TypeError, "valid_seq_len must be a tensor, got list", _lengths([5, 5])),
    _bad("float lengths", TypeError, "valid_seq_len must have dtype.*float32", _lengths(torch.ones(2))),
    _bad("three lengths", ValueError, "valid_seq_len.*each of 2 sequences, got 3", _lengths(torch.tensor([1, 2, 3]))),
    _bad("a long length", ValueError, "valid_seq_len.*from 0 to 5, got 6", _lengths(torch.tensor([6, 2]))),
    _bad("lengths with more keys", ValueError, "query's 5 tokens, got 9", _lengths(torch.tensor([1, 2])), keys=9),
    _bad("no side", ValueError, "seq_padding_type must be.*got 'None'", _lengths(torch.tensor([1, 2]), "None")),
    _bad("empty window", ValueError, "sliding_window must be at least 1, got 0", _with(sliding_window=0)),
    _bad("pair for a window", TypeError, "sliding_window must be an integer, got tuple", _with(sliding_window=(2, 0))),
    _bad("boundaries that fall", ValueError, "cu_seqlens must not decrease", _with(cu_seqlens=torch.tensor([0, 3, 2]))),
    _bad("negative boundary", ValueError, "cu_seqlens.*got -1", _with(cu_seqlens=torch.tensor([-1, 5]))),
    _bad("one boundary", ValueError, r"cu_seqlens must have shape \[N\]", _with(cu_seqlens=torch.tensor(5))),
    _bad("dropout above 1", ValueError, "dropout_p must be between 0 and 1, got 1.5", _with(dropout_p=1.5)),
    _bad("a cap of 0", ValueError, "softcap must be None, or positive.*got 0", _with(softcap=0)),
    _bad("a cap in words", TypeError, "softcap must be.*got str", _with(softcap="50")),
    _bad("sinks in a list", TypeError, "sinks must be a tensor, got list", _with(sinks=[0.0] * 4)),
    _bad("integer sinks", TypeError, "sinks must have dtype.*int64", _with(sinks=torch.arange(4))),
    BadCall(
        "a sink for each head of keys",
        lambda q, k, sinks: functional.scaled_dot_product_attention(q, k, k, enable_gqa=True, sinks=sinks),
        lambda make: [make.normal(2, 4, 5, 8), make.normal(2, 2, 5, 8), make.normal(2)],
        ValueError,
        r"sinks must have shape \[4\], got \[2\]",
    ),
]


def with_backward(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Computes all three gradients, and returns the first. The queries serve as the output's gradient too."""

    def call(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        return torch.autograd.grad(attend(*leaves, *rest), leaves, q)[0]

    return call


def _benchmark(case: Sample, peers_for: Callable[[torch.device], Peers], dtype: torch.dtype, flops: int) -> Benchmark:
    def peers(device: torch.device) -> Peers:
        return {name: with_backward(peer) for name, peer in peers_for(device).items()}

    timed = replace(case, function=with_backward(case.function), reference=with_backward(case.reference), gradients=())
    return Benchmark(f"Attention forward and backward, {SHORT_NAMES[dtype]}", timed, peers, flops=flops)


def _flops(shape: Shape, lengths: list[int], causal: bool) -> int:
    """Of seven products: forward's two, and backward's five."""
    return sum(7 * shape.heads * length**2 * shape.head * (1 if causal else 2) for length in lengths)


def benchmarks(device: torch.device) -> list[Benchmark]:
    batch, tokens = (4, 2048) if device.type == "cuda" else (1, 1024)
    dense = [
        ("BERT", Shape(2 * batch, 12, 12, 512, 512, 64), False),
        ("SmolLM2", Shape(batch, 9, 3, tokens, tokens, 64), True),
        ("Llama-3-8B", Shape(batch, 32, 8, tokens, tokens, 128), True),
    ]
    padded = Shape(4 * batch, 9, 3, tokens, tokens, 64)
    benchmarks = []
    for dtype in (bf16, fp32):
        for name, shape, causal in dense:
            case, lengths = attention.sample(shape, dtype, "", causal, name), [shape.keys] * shape.batch
            benchmarks.append(_benchmark(case, attention_peers.for_prompts, dtype, _flops(shape, lengths, causal)))
        case, flops = padded_sample(padded, dtype, "right", name="SmolLM2"), _flops(padded, falling(padded), True)
        benchmarks.append(_benchmark(case, partial(attention_peers.for_padded, falling(padded)), dtype, flops))
    return benchmarks
