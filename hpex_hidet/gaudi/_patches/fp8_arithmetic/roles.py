"""What each of torch's functions is to FP8, by its name."""

import functools
import re
from typing import Any, NamedTuple

import torch

_OPERATORS = re.compile(r"__([ri]?)(add|sub|mul|div|truediv|floordiv|mod|pow|matmul|eq|ne|lt|le|gt|ge)__")
_UNTAGGED = re.compile(
    # Other names for tagged ops, and elementwise ones without a tag
    r"(add|sub|mul|div|truediv|floordiv|mod|pow|subtract|multiply|divide|true_divide|floor_divide|arc\w+|special_\w+"
    r"|(greater|less|not)(_equal)?|equal|isclose|allclose|isin|searchsorted|bucketize|fix|hardswish|log_sigmoid"
    r"|[pr]relu|gelu|glu|mish"
    # Products
    r"|(add|badd)?b?mm|(add)?mv|addr|(chain_|linalg_)?matmul|v?dot|inner|outer|ger|kron|tensordot|einsum|(bi)?linear"
    r"|(linalg_)?(matrix_power|cross|vecdot|multi_dot)|conv(_transpose)?\dd|convolution|scaled_dot_product_attention"
    # Reductions
    r"|(nan)?(sum|mean)|prod|std|var|cum(sum|prod)|logcumsumexp|_?(log_)?softmax|diff|trace|c?dist|cosine_similarity"
    r"|\w*norm|\w*avg_pool\dd|\w+_loss|index_add|scatter_add)"
)
_SELECTING = re.compile(
    r"clone|copy|where|masked_fill|positive|conj_physical|abs|neg|relu|(am|m|fm)(ax|in)|m(ax|in)imum|aminmax"
)
"""Torch tags these as arithmetic, but they only pick values."""
_ABOUT_DTYPES = {"promote_types", "result_type", "can_cast"}


class Role(NamedTuple):
    is_arithmetic: bool
    """Then it is always computed wide. Other functions are only if torch refuses them, and they keep infinities."""
    is_about_dtypes: bool
    is_in_place: bool
    outputs: frozenset[str]
    """The keywords of the tensors that it fills."""


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return (
        [getattr(packet, each) for each in packet.overloads()]
        if isinstance(packet, torch._ops.OpOverloadPacket)
        else []
    )


@functools.cache
def role_of(name: str) -> Role:
    if operator := _OPERATORS.fullmatch(name):
        name = operator[2] + "_" * (operator[1] == "i")
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    stem = name.removeprefix("_foreach_").removesuffix("_")
    overloads = _overloads(stem)
    is_tagged = any(tag.name in ("pointwise", "reduction") for overload in overloads for tag in overload.tags)
    is_arithmetic = (is_tagged or bool(_UNTAGGED.fullmatch(stem))) and not _SELECTING.fullmatch(stem)
    outputs = {argument.name for overload in overloads for argument in overload._schema.arguments if argument.is_out}
    return Role(is_arithmetic, name in _ABOUT_DTYPES, is_in_place, frozenset({"out", *outputs}))
