"""For programs that keep their own cache of graphs."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._tape import NotCapturableError, storage_key
from hpex_hidet.hpu.graphs._trees import is_plain_object


def input_hash(obj: Any) -> int:
    """Of the nesting, the tensors' shapes and dtypes, the other values, and the autocast and gradient modes."""
    try:
        key = Arguments((obj,), {}).key
    except NotCapturableError as error:
        raise TypeError(f"obj has no hash, as {error}") from None
    return hash((key, repr(key)))  # the text tells -1 from -2, which Python hashes alike


def copy_to(dst: Any, src: Any) -> None:
    """Copies each tensor in `src` into the one at the same place in `dst`."""
    pairs = [(target, source) for target, source in _pairs(dst, src, {}) if target is not source]
    overwritten = {storage_key(target) for target, _ in pairs}
    with torch.no_grad():
        values = [source.clone() if storage_key(source) in overwritten else source for _, source in pairs]
        for (target, _), value in zip(pairs, values, strict=True):
            target.copy_(value)


def _pairs(dst: Any, src: Any, seen: dict[tuple[int, int], object]) -> Iterator[tuple[Tensor, Tensor]]:
    if (id(dst), id(src)) in seen:  # as where a container holds itself
        return
    seen[id(dst), id(src)] = dst, src  # which keeps their ids from being reused
    if isinstance(dst, Tensor) and isinstance(src, Tensor) and dst.shape == src.shape:
        yield dst, src
    elif isinstance(dst, Mapping) and isinstance(src, Mapping) and dst.keys() == src.keys():
        for key in dst:
            yield from _pairs(dst[key], src[key], seen)
    elif isinstance(dst, list | tuple) and isinstance(src, list | tuple) and len(dst) == len(src):
        for target, source in zip(dst, src, strict=True):
            yield from _pairs(target, source, seen)
    elif is_plain_object(dst) and type(dst) is type(src):
        yield from _pairs(vars(dst), vars(src), seen) if dst is not src else ()
    elif any(isinstance(value, Tensor | Mapping | list | tuple) for value in (dst, src)):
        raise ValueError(f"src must be laid out as dst is, got {_described(src)} for {_described(dst)}")


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__} of {len(value)}" if isinstance(value, Mapping | list | tuple) else repr(value)
