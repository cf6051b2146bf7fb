"""FBGEMM's permutations and its bounds check. The `check_*` functions also word the errors that the kernels detect."""

import torch
from torch import Tensor

FATAL, WARNING, IGNORE, NONE = range(4)
"""The modes of the bounds check."""


def _first(is_bad: Tensor) -> int | None:
    return int(is_bad.flatten().byte().argmax()) if is_bad.any() else None


def check_picks(name: str, picks: Tensor, rows: int) -> None:
    if (at := _first((picks < 0) | (picks >= rows))) is not None:
        raise IndexError(f"{name} must be at least 0 and below {rows}, got {int(picks[at])} at position {at}")


def check_rising(name: str, offsets: Tensor, error: type[Exception] = ValueError) -> None:
    if offsets[0] < 0:
        raise error(f"{name} must not be negative, got {int(offsets[0])} at position 0")
    if (at := _first(offsets[1:] < offsets[:-1])) is not None:
        raise error(f"{name} must not decrease, got {offsets[at : at + 2].tolist()} at position {at}")


def _sizes(lengths: Tensor) -> Tensor:
    return lengths.long() if lengths.dim() == 1 else lengths.sum(1)


def check_segments(permute: Tensor, lengths: Tensor, count: int, output_size: int | None) -> None:
    flat = lengths.flatten()
    if (at := _first(flat < 0)) is not None:
        raise ValueError(f"lengths must not be negative, got {int(flat[at])} at position {at}")
    if (at := _first(flat > count)) is not None:  # so that the sums below cannot overflow
        raise ValueError(f"lengths must sum to the {count} indices, got {int(flat[at])} at position {at} alone")
    if (total := int(flat.sum())) != count:
        raise ValueError(f"lengths must sum to the {count} indices, got {total}")
    check_picks("permute", permute, len(lengths))
    size = int(_sizes(lengths)[permute].sum())
    if output_size not in (None, size):
        raise ValueError(f"permuted_lengths_sum must be the sum of the permuted lengths, {size}, got {output_size}")


def _numbered(starts: Tensor, offsets: Tensor, size: int) -> Tensor:
    """Each segment of `offsets` counts up from its start."""
    shifts = (starts - offsets[:-1]).repeat_interleave(offsets.diff(), output_size=size)
    return shifts + torch.arange(size, device=starts.device)


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def sources(permute: Tensor, lengths: Tensor) -> Tensor:
    """Where each item of the result comes from."""
    sizes = _sizes(lengths)
    offsets = _offsets(sizes[permute])
    return _numbered(_offsets(sizes)[permute], offsets, int(offsets[-1]))


def permute_segments(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None, output_size: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    check_segments(permute, lengths, len(indices), output_size)
    picked = sources(permute, lengths)
    return lengths[permute], indices[picked], indices.new_empty(0) if weights is None else weights[picked]


def _summed(grad: Tensor, axis: int, picks: Tensor, rows: int) -> Tensor:
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    shape = *grad.shape[:axis], rows, *grad.shape[axis + 1 :]
    return wide.new_zeros(shape).index_add_(axis, picks, wide).to(grad.dtype)


def permute_segments_backward(grad: Tensor, permute: Tensor, lengths: Tensor, count: int) -> Tensor:
    return _summed(grad, 0, sources(permute, lengths), count)


def check_expansion(permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, output_size: int) -> None:
    check_picks("permute", permute, len(input_offsets) - 1)
    check_rising("input_offsets", input_offsets)
    check_rising("output_offsets", output_offsets)
    if (ends := [int(output_offsets[0]), int(output_offsets[-1])]) != [0, output_size]:
        raise ValueError(f"output_offsets must run from 0 to output_size, {output_size}, got {ends[0]} to {ends[1]}")


def expand_permute(permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, output_size: int) -> Tensor:
    check_expansion(permute, input_offsets, output_offsets, output_size)
    return _numbered(input_offsets[permute].long(), output_offsets.long(), output_size).to(input_offsets.dtype)


def permute_features(input: Tensor, indices: Tensor) -> Tensor:
    check_picks("indices", indices, input.shape[1])
    return input.index_select(1, indices)


def permute_features_backward(grad: Tensor, indices: Tensor, features: int) -> Tensor:
    return _summed(grad, 1, indices, features)


def _repaired(offsets: Tensor, size: int) -> Tensor:
    repaired = offsets.clamp(0, size).cummax(0).values
    repaired[-1] = size
    return repaired


def _table_starts(offsets: Tensor, tables: int) -> Tensor:
    batch = (len(offsets) - 1) // max(tables, 1)
    return offsets[torch.arange(tables + 1, device=offsets.device) * batch].long()


def _bad_indices(rows_per_table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """Those before the first bag belong to no table, and -1 marks a pruned row."""
    starts = _table_starts(offsets, len(rows_per_table))
    in_bags, is_bad = indices[int(starts[0]) :], torch.zeros_like(indices, dtype=torch.bool)
    rows = rows_per_table.repeat_interleave(starts.diff())
    is_bad[int(starts[0]) :] = (in_bags != -1) & ((in_bags < 0) | (in_bags >= rows))
    return is_bad


def check_bags(rows_per_table: Tensor, indices: Tensor, offsets: Tensor) -> None:
    """Raises RuntimeError, as FBGEMM's fatal mode does."""
    check_rising("offsets", offsets, RuntimeError)
    if offsets[-1] != len(indices):
        raise RuntimeError(f"offsets must end at the number of indices, {len(indices)}, got {int(offsets[-1])}")
    if (at := _first(_bad_indices(rows_per_table, indices, offsets))) is not None:
        table = int((_table_starts(offsets, len(rows_per_table)) <= at).sum()) - 1
        raise RuntimeError(
            f"indices must be -1 or one of the {int(rows_per_table[table])} rows of table {table}, "
            f"got {int(indices[at])} at position {at}"
        )


def bounds_check(rows_per_table: Tensor, indices: Tensor, offsets: Tensor, warning: Tensor, mode: int) -> None:
    if mode == FATAL:
        check_bags(rows_per_table, indices, offsets)
    elif mode != NONE:
        repaired = _repaired(offsets, len(indices))
        is_changed, is_bad = repaired != offsets, _bad_indices(rows_per_table, indices, repaired)
        if mode == WARNING:  # FBGEMM counts bags, and so counts once where both ends of the first one change
            twice = int(len(offsets) > 2 and is_changed[:2].all())
            warning.copy_(is_bad.sum() + is_changed.sum() - twice)
        offsets.copy_(repaired)
        indices.masked_fill_(is_bad, 0)
