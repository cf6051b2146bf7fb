"""FP8 attention. The samples' reference is Gaudi's chain without its rounding of the probabilities."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import BadCall, Benchmark, Cases, Inputs, Sample
from hpex_hidet._ops._core.checks import FP8
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import peers as attention_peers
from hpex_hidet._ops.attention.cases.forward import Shape
from hpex_hidet._ops.attention.cases.peers import Peers
from hpex_hidet._ops.attention.cases.training import seeded
from hpex_hidet._ops.fp8_attention import call as fp8_call
from hpex_hidet._ops.fp8_attention import reference
from hpex_hidet._ops.fp8_cast.reference import to_fp8
from hpex_hidet.kernels import fp8_fused_sdpa

e4m3, e5m2 = FP8
bf16 = torch.bfloat16
_NAMES = {e4m3: "e4m3", e5m2: "e5m2", bf16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

# No two are alike, none is a power of two, and the two of the probabilities do not cancel.
SCALES = {"d_scale_q": 0.11, "d_scale_k": 0.07, "d_scale_v": 0.03, "q_scale_s": 400.0, "d_scale_s": 0.003}
_Q_SCALE_O, _D_SCALE_DO = 70.0, 0.3


def plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    *,
    weights_dtype: torch.dtype | None = None,
    **scales: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    seed = torch.randint(2**63 - 1, (1,), device=q.device) if dropout_p else None
    factors = [scales.get(name, 1.0) for name in fp8_call.Scales._fields]
    dtype = bf16 if q.dtype in FP8 and "q_scale_o" not in scales else q.dtype
    options = causal, q.shape[-1] ** -0.5, dropout_p
    return reference.chain((q, k, v, mask, None, seed), options, factors, dtype, weights_dtype)


def _with_scales(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Takes the scales last, by position."""

    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, *scales: Any) -> Any:
        return function(q, k, v, mask, p, causal, **dict(zip(names, scales, strict=True)))

    return call


def _in_bfloat16(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """The amaxes and an FP8 output are as precise as the 16-bit weights allow."""

    def call(q: Tensor, *rest: Any) -> list[Tensor]:
        results = _with_scales(function, names)(q, *rest)
        return [result if q.dtype is torch.float64 else result.to(bf16) for result in results]

    return call


def _quantised(arguments: Any, dtype: torch.dtype) -> list[Tensor]:
    """With the same strides."""
    q, k, v, *_ = arguments
    pairs = zip((q, k, v), SCALES.values(), strict=False)
    return [torch.empty_like(x, dtype=dtype).copy_(to_fp8(x.float() / scale, dtype)) for x, scale in pairs]


def sample(
    shape: Shape,
    dtype: torch.dtype,
    mask: str = "",
    causal: bool = False,
    dropout_p: float = 0.0,
    fp8_out: bool = False,
    on_device: bool = True,
    name: str = "",
) -> Sample:
    """With a dtype that is not FP8, a measurement run."""
    base = attention.sample(shape, bf16 if dtype in FP8 else dtype, mask, causal, name)
    scales = (SCALES | ({"q_scale_o": _Q_SCALE_O} if fp8_out else {})) if dtype in FP8 else {}

    def arguments(make: Inputs) -> tuple[Any, ...]:
        q, k, v, attn_mask, *_ = base.arguments(make)
        values = [torch.tensor([scale], device=make.device) if on_device else scale for scale in scales.values()]
        return *(_quantised((q, k, v), dtype) if scales else (q, k, v)), attn_mask, dropout_p, causal, *values

    ours = partial(fp8_fused_sdpa, is_amax_s=True, is_amax_o=True)
    label = base.label.replace("bf16", _NAMES[dtype]) + f" dropout {dropout_p}" * bool(dropout_p)
    label += " FP8 output" * fp8_out + " float scales" * (not on_device) + " measured" * (not scales)
    return Sample(label, seeded(_in_bfloat16(ours, [*scales])), seeded(_in_bfloat16(plain, [*scales])), arguments)


class _Context:
    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


def _both_passes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, grad: Tensor) -> Any:
    ctx, scales = _Context(), fp8_call.Scales(**SCALES)
    scales = scales._replace(d_scale_k=torch.tensor(scales.d_scale_k, device=q.device))
    out, _, _ = fp8_call.forward(ctx, fp8_call.prepare(q, k, v, mask, p, causal), scales, (q, k, v), trains=True)
    *gradients, amax_ds = fp8_call.backward(ctx, grad, torch.tensor([_D_SCALE_DO], device=q.device))
    return out, *gradients, amax_ds.to(bf16)


def _plain_passes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, grad: Tensor) -> Any:
    seed = torch.randint(2**63 - 1, (1,), device=q.device) if p else None
    operands, options = (q, k, v, mask, None, seed), (causal, q.shape[-1] ** -0.5, p)
    out = reference.chain(operands, options, [*SCALES.values(), 1.0], bf16 if q.dtype in FP8 else q.dtype, None)[0]
    gradients = reference.backward(*operands, None, None, grad, *[None] * 6, *options, *SCALES.values(), _D_SCALE_DO)
    return out, *(gradient.to(out.dtype) for gradient in gradients)


def training_sample(shape: Shape, dtype: torch.dtype, mask: str = "", causal: bool = False, p: float = 0.0) -> Sample:
    """The output, the three gradients and amax_ds, for an output gradient in e5m2."""
    base = sample(shape, dtype, mask, causal, p, name="training")

    def arguments(make: Inputs) -> tuple[Any, ...]:
        grad = make.normal(shape.batch, shape.heads, shape.queries, shape.value_head or shape.head)
        return *base.arguments(make)[:6], to_fp8(grad, e5m2)

    return Sample(base.label, seeded(_both_passes), seeded(_plain_passes), arguments)


SAMPLES = [
    sample(Shape(1, 2, 1, 40, 40, 64), e4m3, causal=True),
    sample(Shape(2, 4, 2, 150, 150, 64), e4m3, causal=True, on_device=False),
    sample(Shape(2, 6, 2, 1, 700, 64), e4m3, "padding", fp8_out=True, name="decode"),
    sample(Shape(1, 2, 2, 35, 67, 19, 90), e5m2, "bias", dropout_p=0.3, fp8_out=True),
    sample(Shape(1, 2, 1, 40, 70, 32), bf16, causal=True),
    training_sample(Shape(2, 4, 2, 150, 150, 64), e4m3, causal=True),
]


def _bad(label: str, error: type[Exception], message: str, *dtypes: torch.dtype, **keywords: Any) -> BadCall:
    def call(*qkv: Any) -> Any:
        beside: dict[str, Any] = {
            name: x.to(qkv[0].device) if isinstance(x, Tensor) else x for name, x in keywords.items()
        }
        return fp8_fused_sdpa(*qkv, **beside)

    def arguments(make: Inputs) -> list[Tensor]:
        return [make.normal(1, 2, 5, 8).to(dtype) for dtype in dtypes or [e4m3] * 3]

    return BadCall(label, call, arguments, error, message)


BAD_CALLS = [
    _bad("mixed formats", TypeError, "value must have dtype torch.float8_e4m3fn, got.*e5m2", e4m3, e4m3, e5m2),
    _bad("integers", TypeError, "query must have dtype.*got torch.int8", *[torch.int8] * 3),
    _bad("a scale for each head", ValueError, r"d_scale_k must have one element.*\[2\]", d_scale_k=torch.ones(2)),
    _bad("integer scale", TypeError, "q_scale_o must have dtype.*int64", q_scale_o=torch.ones(1, dtype=torch.int64)),
    _bad("text for a scale", TypeError, "d_scale_v must be a number, got str", d_scale_v="1"),
    _bad("scale in a measurement run", ValueError, "d_scale_q needs FP8 tensors", *[bf16] * 3, d_scale_q=2.0),
    _bad("FP8 mask", TypeError, "attn_mask must have dtype.*got.*e4m3", attn_mask=torch.ones(5, 5).to(e4m3)),
    _bad("long length", ValueError, "valid_seq_len.*each of 1 sequences", valid_seq_len=torch.tensor([1, 2])),
]


def _upcast(dtype: torch.dtype, peer: Callable[..., Tensor], *arguments: Any) -> Tensor:
    q, k, v, mask, p, causal, *scales = arguments
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s = (scale.reshape(()) for scale in scales)
    # The queries and the output are the smallest tensors that can take the scales.
    out = peer(q.mul_(d_scale_q * d_scale_k), k, v, mask, p, causal)
    return out.mul_(d_scale_v * q_scale_s * d_scale_s).to(bf16)


def _peers(peers_for: Callable[[torch.device], Peers], device: torch.device) -> Peers:
    fused = {name: peer for name, peer in peers_for(device).items() if name != "unfused"}
    dtypes = (bf16,) if device.type == "cuda" else (bf16, torch.float32)
    return {f"{name}, upcast to {_NAMES[t]}": partial(_upcast, t, peer) for name, peer in fused.items() for t in dtypes}


def _timed(shape: Shape, causal: bool, name: str) -> Sample:
    base, names = sample(shape, e4m3, causal=causal, name=name), [*SCALES]

    def output_of(function: Callable[..., Any]) -> Callable[..., Tensor]:
        return lambda *arguments: _with_scales(function, names)(*arguments)[0]

    return Sample(base.label, output_of(fp8_fused_sdpa), output_of(plain), base.arguments)


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch, tokens = (4, 2048) if device.type == "cuda" else (1, 1024)
    prompts = [
        ("BERT", Shape(2 * batch, 12, 12, 512, 512, 64), False),
        ("SmolLM2", Shape(batch, 9, 3, 2 * tokens, 2 * tokens, 64), True),
        ("Llama-3-8B", Shape(batch, 32, 8, tokens, tokens, 128), True),
    ]
    decodes = {"SmolLM2": Shape(8, 9, 3, 1, 4096, 64), "Llama-3-8B": Shape(batch, 32, 8, 1, 4096, 128)}
    benchmarks = []
    for name, shape, causal in prompts:
        flops = shape.batch * shape.heads * shape.queries * shape.keys * shape.head * (2 if causal else 4)
        peers = partial(_peers, attention_peers.for_prompts)
        benchmarks.append(Benchmark("FP8 attention", _timed(shape, causal, name), peers, flops=flops))
    for name, shape in decodes.items():
        moved, peers = (
            2 * shape.batch * shape.kv_heads * shape.keys * shape.head,
            partial(_peers, attention_peers.for_decoding),
        )
        benchmarks.append(Benchmark("FP8 attention decode", _timed(shape, False, name), peers, moved))
    return benchmarks


CASES = Cases("fp8_attention", SAMPLES, BAD_CALLS, _benchmarks)
