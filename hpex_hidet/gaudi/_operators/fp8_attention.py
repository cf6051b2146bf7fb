"""The backward operator of FP8 attention. It is handed the whole of P, so it is four FP8 products around softmax's
backward pass, and rounds to FP8 wherever Gaudi's scales say. Heads only broadcast: grouped heads come at rank 5."""

import torch
from torch import Tensor

from hpex_hidet._ops import softmax
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.checks import FP8
from hpex_hidet._ops._core.scales import Scale, check_single
from hpex_hidet._ops.attention import call, dropout
from hpex_hidet._ops.fp8_cast import Copy, cast, cast_back
from hpex_hidet._ops.fp8_gemm import fp8_gemm


def _check_tensors(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, P: Tensor, dm: Tensor | None, out: Tensor) -> None:
    call.check_tensors(q, k, v, None)
    for name, tensor in (("grad", grad), ("q", q), ("k", k), ("v", v), ("P", P)):
        checks.has_dtype(name, tensor, (*FP8, *checks.DTYPE_NAMES) if name == "P" else FP8)
        checks.is_beside(name, tensor, q)
    leading = P.shape[:-2]
    checks.has_shape("P", P, (*leading, q.shape[-2], k.shape[-2]))
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.broadcasts_to(name, tensor.shape, (*leading, *tensor.shape[-2:]))
    for name, tensor in (("grad", grad), ("fwd_out", out)):
        checks.has_shape(name, tensor, (*leading, q.shape[-2], v.shape[-1]))
    if dm is not None:
        checks.has_shape("dm", dm, P.shape)
        checks.is_beside("dm", dm, q)


def _scalar(name: str, scale: Scale, q: Tensor) -> Tensor | None:
    if scale is not None and not isinstance(scale, Tensor):
        return q.new_full((), checks.real_number(name, scale), dtype=torch.float32)
    check_single(name, scale, q)
    return None if scale is None else scale.detach().reshape(())


def _undoing(d_scale: Tensor | None, q_scale: Tensor | None) -> Tensor | None:
    return q_scale.reciprocal() if d_scale is None and q_scale is not None else d_scale


def _gradient(input: Tensor, a: Tensor, b: Tensor, *scales: Tensor | None, factor: float) -> Tensor:
    if input.shape[:-2] == a.shape[:-2]:
        return fp8_gemm(a, b, *scales, out_dtype=torch.bfloat16, scale=factor)
    return fp8_gemm(a, b, *scales, out_dtype=torch.float32, scale=factor).sum_to_size(input.shape).bfloat16()


@torch.no_grad()
def fp8_sdpa_bwd(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    P: Tensor,
    dm: Tensor | None,
    is_causal: bool,
    p: float,
    scale: float,
    *rest: Scale,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """P already holds the causality, and with v it gives what `fwd_out` would. amax_ds is always measured."""
    *scales, _, fwd_out = rest
    assert isinstance(fwd_out, Tensor)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, got {p}")
    if p and dm is None:
        raise ValueError(f"dm must be dropout's mask when p is {p}, got None")
    _check_tensors(grad, q, k, v, P, dm := dm if p else None, fwd_out)
    names = [f"d_scale_{name}" for name in ("q", "k", "v", "s", "do", "ds")] + ["q_scale_s", "q_scale_ds"]
    of_q, of_k, of_v, of_s, of_do, of_ds, to_s, to_ds = (_scalar(*pair, q) for pair in zip(names, scales, strict=True))
    of_s, of_ds, boost = _undoing(of_s, to_s), _undoing(of_ds, to_ds), dropout.boost(p)

    weights = kept_weights = P if P.dtype in FP8 else cast(P, Copy(q.dtype, to_s)).first
    dweights = fp8_gemm(grad, v.mT, of_do, of_v, out_dtype=torch.float32, scale=boost)
    if dm is not None:
        is_dropped = dm == 0
        dweights.masked_fill_(is_dropped, 0)
        kept_weights = weights.view(torch.uint8).masked_fill(is_dropped, 0).view(weights.dtype)
    wide_dscores = softmax.backward_op(dweights, cast_back(weights, of_s, torch.float32), torch.float32)
    dscores = cast(wide_dscores, Copy(grad.dtype, to_ds), amax=True)
    return (
        _gradient(q, dscores.first, k, of_ds, of_k, factor=scale),
        _gradient(k, dscores.first.mT, q, of_ds, of_q, factor=scale),
        _gradient(v, kept_weights.mT, grad, of_s, of_do, factor=boost),
        dscores.amax.reshape(1),
    )
