"""The arguments of attention over packed sequences, and their checks."""

import itertools

import numpy as np
import torch
from torch import Tensor

from _hpex_kernels.attention.problem import MAX_HEAD
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments, Size


class Varlen(Arguments):
    """As for torch's `varlen_attn`. A negative `left` or `right` is no limit, and 0 `splits` leave the choice to us."""

    query: Tensor
    key: Tensor
    value: Tensor
    cu_seq_q: Tensor
    cu_seq_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None
    sinks: Tensor | None
    max_q: Size
    max_k: Size
    left: int
    right: int
    scale: float
    softcap: float | None
    splits: int

    @property
    def sequences(self) -> int:
        return self.cu_seq_q.shape[0] - 1

    @property
    def window(self) -> tuple[int, int]:
        left, right = (
            checks.MAX_EXTENT if side < 0 else min(side, checks.MAX_EXTENT) for side in (self.left, self.right)
        )
        return left, right

    @property
    def capacity(self) -> int:
        """The most keys that a sequence could have."""
        if self.block_table is None:
            return self.key.shape[0]
        return self.block_table.shape[1] * self.key.shape[1] if self.key.shape[0] else 0

    def check(self) -> None:
        self._check_heads()
        self._check_tables()
        for name, length in ("max_q", self.max_q), ("max_k", self.max_k):
            if length < 0:
                raise ValueError(f"{name} must not be negative, got {length}")
        if self.sinks is not None:
            checks.has_dtype("sinks", self.sinks, (torch.promote_types(self.query.dtype, torch.float32),))
            checks.is_beside("sinks", self.sinks, self.query)
            checks.has_shape("sinks", self.sinks, (self.query.shape[1],))

    def _check_heads(self) -> None:
        q, k, v = self.query, self.key, self.value
        check_ranks(q, k, v, self.block_table)
        checks.has_dtype("query", q)
        for name, tensor, channels in ("key", k, q.shape[2]), ("value", v, v.shape[-1]):
            checks.has_dtype(name, tensor, (q.dtype,))
            checks.is_beside(name, tensor, q)
            checks.has_shape(name, tensor, (*k.shape[:-1], channels))
            if not 1 <= channels <= MAX_HEAD:
                raise ValueError(f"{name} must have from 1 to {MAX_HEAD} channels a head, got {channels}")
        if k.shape[-2] == 0 or q.shape[1] % k.shape[-2]:
            raise ValueError(f"query must have a multiple of key's {k.shape[-2]} heads, got {q.shape[1]}")

    def _check_tables(self) -> None:
        if self.cu_seq_q.dim() != 1 or self.cu_seq_q.shape[0] == 0:
            raise ValueError(f"cu_seq_q must have shape [sequences + 1], got {list(self.cu_seq_q.shape)}")
        count, table = self.sequences, self.block_table
        if table is None and self.cu_seq_k is None:
            raise ValueError("cu_seq_k must be a tensor unless there is a block_table, got None")
        if table is not None and self.seqused_k is None:
            raise ValueError("with a block_table, seqused_k must be a tensor, got None")
        if table is not None and table.dim() != 2:
            raise ValueError(f"block_table must have shape [{count}, pages a sequence], got {list(table.shape)}")
        for name, tensor, shape in (
            ("cu_seq_q", self.cu_seq_q, (count + 1,)),
            ("cu_seq_k", self.cu_seq_k, (count + 1,)),
            ("seqused_k", self.seqused_k, (count,)),
            ("block_table", table, (count, 0 if table is None else table.shape[1])),
        ):
            if tensor is not None:
                checks.has_dtype(name, tensor, (torch.int32,))
                checks.is_beside(name, tensor, self.query)
                checks.has_shape(name, tensor, shape)

    def readable(self) -> "Varlen":
        """Copies whatever the kernels cannot read in place."""
        checks.fits_kernels("query", self.query)
        if max(self.capacity, self.key.shape[0]) > checks.MAX_EXTENT:
            raise ValueError(f"key may have at most 2**30 pages, and tokens a sequence, got {list(self.key.shape)}")
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return self.replace(**{name: layout.with_dense_rows(tensor) for name, tensor in tensors.items()})

    def check_values(self) -> None:
        """For tensors on the host. Each of torch's ops would take longer than Python does over a batch's integers."""
        lengths = _lengths("cu_seq_q", self.cu_seq_q, len(self.query))
        if lengths and max(lengths) > self.max_q:
            raise ValueError(f"max_q must be at least the longest sequence's {max(lengths)} queries, got {self.max_q}")
        if self.block_table is None:
            assert self.cu_seq_k is not None
            rooms = _lengths("cu_seq_k", self.cu_seq_k, len(self.key))
        else:
            rooms = [self.block_table.shape[1] * self.key.shape[1]] * self.sequences
        if self.seqused_k is None:
            return
        used = self.seqused_k.tolist()
        for sequence, (length, room) in enumerate(zip(used, rooms, strict=True)):
            if not 0 <= length <= room:
                raise ValueError(f"seqused_k must be from 0 to {room} for sequence {sequence}, got {length}")
        if self.block_table is not None:
            _check_pages(self.block_table, used, *self.key.shape[:2])


def check_ranks(query: Tensor, key: Tensor, value: Tensor, block_table: Tensor | None) -> None:
    by_token = "tokens, heads, channels"
    by_key = by_token if block_table is None else f"pages, {by_token}"
    for name, tensor, axes in ("query", query, by_token), ("key", key, by_key), ("value", value, by_key):
        if tensor.dim() != axes.count(",") + 1:
            raise ValueError(f"{name} must have shape [{axes}], got {list(tensor.shape)}")


def _lengths(name: str, boundaries: Tensor, tokens: int) -> list[int]:
    values = boundaries.tolist()
    lengths = [end - first for first, end in itertools.pairwise(values)]
    if lengths and min(lengths) < 0:
        raise ValueError(f"{name} must not decrease, got a step of {min(lengths)}")
    if values[0] < 0 or values[-1] > tokens:
        raise ValueError(
            f"{name} must hold values from 0 to {tokens}, got {values[0] if values[0] < 0 else values[-1]}"
        )
    return lengths


def _check_pages(table: Tensor, used: list[int], pages: int, page_size: int) -> None:
    """Entries past a sequence's last page may hold anything."""
    entries = table.numpy()
    is_bad = entries.view(np.uint32) >= pages
    if is_bad.any() and (is_bad := is_bad & (np.arange(table.shape[1]) * page_size < np.c_[used])).any():
        sequence, index = np.argwhere(is_bad)[0]
        raise ValueError(
            f"block_table must name pages from 0 to {pages - 1}, got {entries[sequence, index]} for sequence {sequence}"
        )
