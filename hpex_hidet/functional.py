"""Our kernels under the names and signatures of `torch.nn.functional`."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import masked_softmax as _masked_softmax
from hpex_hidet._ops import rms_norm as _rms_norm
from hpex_hidet._ops import softmax as _softmax
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype, rms_norm_dtype
from hpex_hidet._ops.attention import call, spans
from hpex_hidet._ops.ctc import loss as _ctc
from hpex_hidet._ops.masked_softmax import call as masked_softmax_call
from hpex_hidet._ops.moe import op as _moe
from hpex_hidet._ops.moe import validation as _moe_validation

__all__ = ["ctc_loss", "masked_softmax", "mixture_of_experts", "rms_norm", "scaled_dot_product_attention", "softmax"]

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`input / sqrt(mean(input**2) + eps) * weight`, with the mean over the last `len(normalized_shape)` axes.

    The result has the input's dtype. As in torch, `eps` defaults to the epsilon of the arithmetic, which is
    float32's for the 16-bit dtypes too.
    """
    checks.is_tensor("input", input)
    if weight is not None:
        checks.is_tensor("weight", weight)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(f"normalized_shape must be a tuple or list of sizes, got {normalized_shape!r}")
    shape, axes = tuple(normalized_shape), len(normalized_shape)
    if axes == 0 or input.shape[-axes:] != shape:
        raise ValueError(f"normalized_shape must be the last axes of input, {list(input.shape)}, got {list(shape)}")
    if eps is None:
        eps = _FLOAT64_EPS if input.dtype is torch.float64 else _FLOAT32_EPS
    eps, dtype = checks.real_number("eps", eps), rms_norm_dtype(input)
    if axes == 1:
        return _rms_norm.forward_op(input, weight, eps, dtype)
    if weight is not None:
        checks.has_shape("weight", weight, shape)
        weight = weight.flatten()
    return _rms_norm.forward_op(input.flatten(-axes), weight, eps, dtype).view(input.shape)


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax along `dim`, after casting the input to `dtype` if one is given.

    The kernel runs along the last axis, so any other costs two transposing copies.
    """
    checks.is_tensor("input", input)
    if dim is None:  # torch's deprecated guess, with its warning
        dim = torch.nn.functional._get_softmax_dim("softmax", input.dim(), _stacklevel)  # type: ignore[attr-defined]
    if not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    dim, rank = int(dim), max(input.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    if dtype is None:
        dtype = reduction_dtype(input)
    elif dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be {' or '.join(map(str, checks.FLOATS))}, got {dtype}")
    elif dtype is not torch.float32 or input.dtype not in checks.DTYPE_NAMES:  # the kernel widens by itself
        input = input.to(dtype)
    if dim % rank == rank - 1:
        return _softmax.forward_op(input, dtype, False)
    return _softmax.forward_op(input.transpose(dim, -1), dtype, False).transpose(dim, -1).contiguous()


def masked_softmax(
    input: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    is_causal: bool = False,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`softmax(input * scale + mask)` over the visible columns of the last axis, with a result in `dtype`.

    Column j of a row is visible if `starts <= j < ends`, for integer tensors that broadcast to `input.shape[:-1]`.
    With `is_causal`, row i of each matrix also sees only columns 0 to i. Hidden columns give 0 whatever they hold, and
    so does a row that has no logit above -inf.
    """
    masked_softmax_call.check_input("input", input, is_matrix=bool(is_causal))
    if mask is not None:
        checks.is_tensor("mask", mask)
    starts = masked_softmax_call.row_bounds("starts", starts, input)
    ends = masked_softmax_call.row_bounds("ends", ends, input)
    input, dtype = masked_softmax_call.with_result_dtype("dtype", input, dtype)
    scale = checks.real_number("scale", scale)
    return _masked_softmax.forward_op(input, mask, starts, ends, scale, bool(is_causal), dtype)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The connectionist temporal classification loss of `log_probs`, which is `[T, N, C]` or `[T, C]`.

    `targets` is padded, `[N, S]`, or concatenated. As in torch, the gradient is right for log-probabilities that come
    from a log-softmax. Lengths and labels that are on a GPU are not checked: a bad one makes its sequence's loss NaN.
    """
    arguments = _ctc.op_arguments(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
    return _ctc.forward_op(*arguments)


def mixture_of_experts(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    gate: Tensor | Sequence[Tensor],
    up: Tensor | Sequence[Tensor],
    down: Tensor | Sequence[Tensor],
    *,
    activation: str = "silu",
) -> Tensor:
    """For each token x, the weighted sum of `down(activation(gate(x)) * up(x))` over the experts that it is routed to.

    `hidden_states` is `[tokens, hidden]`. The table of expert ids and `router_weights` are `[tokens, top_k]`, and an id
    that names no expert adds nothing. `gate`, `up` and `down` have a matrix for each expert, shaped as `nn.Linear`'s,
    in a list or a stack. `activation` is "silu", "gelu" or "relu". There is no gradient: a backward pass raises.
    """
    _moe_validation.check_dense(hidden_states, expert_routing_table, router_weights)
    _moe_validation.check_activation(activation)
    named = {"gate": gate, "up": up, "down": down}
    lists = [_moe_validation.as_list(name, value) for name, value in named.items()]
    _moe_validation.check_count("up", lists[1], len(gate))
    x, lists = _moe.with_autocast(hidden_states, *lists)
    return _moe.mixture_op(x, expert_routing_table, router_weights, *lists, True, activation, 0)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    sliding_window: int | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`dropout(softmax(scale * query @ key.mT + attn_mask)) @ value`, without ever storing the scores.

    A boolean mask is True where a query may look. With `is_causal`, query i sees keys 0 to i. With `sliding_window`,
    it sees the keys j for which `abs(i - j) < sliding_window`, where under `causal_lower_right` the last query stands
    at the last key. `cu_seqlens`, of shape `[N]` or `[batch, N]`, holds the boundaries of sequences that are packed
    along the axis of tokens, and each sees only itself. All that are given apply, and a query that sees no key gets
    zeros.
    """
    call.check_tensors(query, key, value, attn_mask)
    visible, lead = None, 0
    if spans.is_causal_bias(attn_mask):
        visible, lead, attn_mask = spans.of_causal_bias(attn_mask, query, key), spans.lead_of(attn_mask), None
    if sliding_window is not None:
        visible = spans.intersection(visible, spans.of_window(sliding_window, query, lead))
    if cu_seqlens is not None:
        visible = spans.intersection(visible, spans.of_boundaries(cu_seqlens, query, key))
    if enable_gqa:
        key, value = _with_equal_heads(key, value)
    return call.prepare(query, key, value, attn_mask, visible, bool(is_causal), scale, dropout_p, enable_gqa).output()


def _with_equal_heads(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Torch lets each have its own divisor of the query's heads."""
    if min(key.dim(), value.dim()) < 3 or key.shape[-3] == value.shape[-3] or min(key.shape[-3], value.shape[-3]) < 2:
        return key, value
    heads = math.lcm(key.shape[-3], value.shape[-3])
    return key.repeat_interleave(heads // key.shape[-3], -3), value.repeat_interleave(heads // value.shape[-3], -3)
