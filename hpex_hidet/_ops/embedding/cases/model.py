"""A model's tables: inputs for them, our lookup in them, and the same through `F.embedding_bag`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops._core.reference import widened
from hpex_hidet.kernels import fbgemm

Lengths = Callable[[Inputs], Tensor]
"""Makes the `[tables, batch]` lengths of the bags."""


@dataclass(frozen=True)
class Model:
    rows: Sequence[int]
    widths: Sequence[int]
    mean: bool = False
    kernel_mode: Sequence[int] | None = None

    @cached_property
    def sizes(self) -> list[int]:
        return [rows * width for rows, width in zip(self.rows, self.widths, strict=True)]

    @cached_property
    def layout(self) -> tuple[list[int], list[int], int]:
        """`weights_offsets`, `D_offsets` and `total_D`."""
        return [0, *itertools.accumulate(self.sizes[:-1])], [0, *itertools.accumulate(self.widths)], sum(self.widths)

    def ours(self, weights: Tensor, indices: Tensor, offsets: Tensor, scales: Tensor | None = None) -> Tensor:
        if scales is None:
            call = weights, *self.layout, indices, offsets, int(self.mean), self.kernel_mode
            return fbgemm.split_embedding_codegen_lookup_function(*call)
        return fbgemm.split_embedding_codegen_lookup_sgd_function_hpu(
            weights, None, *self.layout, 0, None, 0, indices, offsets, int(self.mean), scales, None, False, 0.0, False
        )

    def split(self, indices: Tensor, offsets: Tensor) -> list[tuple[slice, Tensor]]:
        """Each table's part of the indices, and its own offsets."""
        batch, parts = (len(offsets) - 1) // len(self.rows), []
        for table, mode in enumerate(self.kernel_mode or [1] * len(self.rows)):
            every = offsets if mode else torch.arange(len(offsets), device=offsets.device)
            own = every[table * batch : (table + 1) * batch + 1].to(indices.dtype)
            parts.append((slice(int(own[0]), int(own[-1])), own - own[0]))
        return parts

    def tables(self, weights: Tensor) -> list[Tensor]:
        return [flat.view(-1, width) for flat, width in zip(weights.split(self.sizes), self.widths, strict=True)]

    def plain(self, weights: Tensor, indices: Tensor, offsets: Tensor, scales: Tensor | None = None) -> Tensor:
        """Widened first, as `F.embedding_bag` may otherwise round each partial sum of a gradient."""
        pooled = []
        for table, (part, own) in zip(self.tables(widened(weights)), self.split(indices, offsets), strict=True):
            factors = None if scales is None else scales[part].to(table.dtype)
            sums = F.embedding_bag(
                indices[part], table, own, mode="sum", per_sample_weights=factors, include_last_offset=True
            )
            pooled.append(sums / own.diff().clamp(min=1)[:, None] if self.mean else sums)
        return torch.cat(pooled, 1).to(weights.dtype if scales is None else pooled[0].dtype)

    def bags(self, make: Inputs, lengths: Tensor, skew: int = 1) -> tuple[Tensor, Tensor]:
        """With a `skew` above 1 some rows are far more popular than others, and lie anywhere in their table."""
        parts = []
        for rows, count in zip(self.rows, lengths.sum(1).tolist(), strict=True):
            ranks = ((make.integers(count, below=1 << 40).double() / (1 << 40)) ** skew * rows).long()
            parts.append(ranks * 1_000_003 % rows)
        return torch.cat(parts), F.pad(lengths.flatten().cumsum(0), (1, 0)).to(make.device)

    def sample(
        self,
        label: str,
        lengths: Lengths,
        dtype: torch.dtype = torch.float32,
        integers: tuple[torch.dtype, torch.dtype] = (torch.int64, torch.int64),
        weighted: bool = False,
        skew: int = 1,
    ) -> Sample:
        def arguments(make: Inputs) -> list[Any]:
            indices, offsets = self.bags(make, lengths(make), skew)
            scales = [make.normal(len(indices))] if weighted else []
            return [
                make.normal(sum(self.sizes), dtype=dtype),
                indices.to(integers[0]),
                offsets.to(integers[1]),
                *scales,
            ]

        return Sample(label, self.ours, self.plain, arguments, gradients=(0, 3) if weighted else (0,))
