"""`torch.nn.MultiheadAttention`, which Dynamo leaves as one node."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from _hpex_kernels.attention.problem import MAX_HEAD
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._attention import attention, attention_over_bias, autocast_mask
from hpex_hidet.compiler._choice import reason_to_leave
from hpex_hidet.compiler._products import linear
from hpex_hidet.compiler._replacement import Kind, Replacement, Step, stand_in

_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
_UNUSUAL = "bias_k", "bias_v", "add_zero_attn", "use_separate_proj_weight", "static_k", "static_v"


@stand_in
def torchs_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@stand_in
def one_bias(mask: Tensor | None, padding: Tensor | None, heads: int) -> Tensor:
    terms = [] if padding is None else [padding[:, None, None]]
    terms += [] if mask is None else [mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask]
    first, *rest = (term if term.is_floating_point() else torch.where(term, -math.inf, 0.0) for term in terms)
    return sum(rest, first)


@stand_in
def multi_head_attention(
    query: Tensor, key: Any, value: Any, weight: Tensor, bias: Any, mask: Any, settings: Any, dtype: torch.dtype
) -> Tensor:
    """From and to `[tokens, batch, channels]`, before the last projection. Self-attention has no key or value."""
    heads, has_our_products, is_written_out, options = settings
    project = linear if has_our_products else torchs_linear
    if key is None:
        projected = project(query, weight, bias, dtype).chunk(3, -1)
    else:
        layers = zip((query, key, value), weight.chunk(3), [None] * 3 if bias is None else bias.chunk(3), strict=True)
        projected = tuple(project(*layer, dtype) for layer in layers)
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in projected)
    attend = attention_over_bias if is_written_out and mask is not None else attention
    return attend(q, k, v, mask, options, dtype).permute(2, 0, 1, 3).flatten(-2)


def multi_head_attentions(root: Node) -> Iterator[Replacement]:
    name, picked, _ = nodes.read(root)
    if name != "getitem" or picked["rest"] != (0,) or not isinstance(called := picked["input"], Node):
        return
    if called.target is not functional.multi_head_attention_forward or not nodes.is_usual(called):
        return
    bound = _SIGNATURE.bind(*called.args, **called.kwargs)
    bound.apply_defaults()
    given, result = bound.arguments, nodes.value(root)
    heads, dropout_p = given["num_heads"], nodes.number(given["dropout_p"]) if given["training"] else 0.0
    if any(given[name] for name in _UNUSUAL) or result.dim() != 3 or type(heads) is not int or dropout_p is None:
        return
    if nodes.value(given["query"]).shape[-1] > heads * MAX_HEAD:
        return
    masks, is_written_out = (given["attn_mask"], given["key_padding_mask"]), bool(given["need_weights"])
    causal = bool(given["is_causal"]) and not masks[1] and not is_written_out  # when torch trusts the hint
    mask = Step(autocast_mask, Step(one_bias, *masks, heads)) if any(masks) and not causal else None
    inputs = given["query"], given["key"], given["value"]
    has_our_products = not reason_to_leave("linear", result.device, result.dtype)
    settings = heads, has_our_products, is_written_out, dict(dropout_p=dropout_p, is_causal=causal)
    inputs = (inputs[0], None, None) if len(set(inputs)) == 1 else inputs
    first, last = ((given[f"{end}_proj_weight"], given[f"{end}_proj_bias"]) for end in ("in", "out"))
    step = Step(multi_head_attention, *inputs, *first, mask, settings, result.dtype)
    step = Step(linear if has_our_products else torchs_linear, step, *last, result.dtype)
    kind: Kind = "written-out attention" if is_written_out else "attention"
    yield Replacement(kind, step, [called, root], draws=bool(dropout_p))
