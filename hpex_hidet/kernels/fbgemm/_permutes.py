"""Permutations of jagged and of pooled features, and the bounds check."""

import numbers

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.sparse import bounds, expansion, features, segments
from hpex_hidet._ops.sparse.reference import FATAL, NONE


def _count(name: str, value: object) -> int:
    """An integer, or a tensor that holds one, as in `offsets[-1]`."""
    if type(value) is not int:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, torch.SymInt):
            return value  # type: ignore[return-value]
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if not torch.compiler.is_compiling() and not 0 <= value <= checks.MAX_EXTENT:
        raise ValueError(f"{name} must be from 0 to 2**30, got {value}")
    return value


def _permute(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None, size: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    checks.is_tensor("permute", permute)
    checks.is_tensor("indices", indices)
    if weights is not None:
        checks.is_tensor("weights", weights)
    if size is not None:
        size = _count("permuted_lengths_sum", size)
    new_lengths, new_indices, new_weights = segments.forward_op(permute, lengths, indices, weights, size)
    return new_lengths, new_indices, None if weights is None else new_weights


def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    indices: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The lengths, indices and weights in which segment i is the input's segment `permute[i]`.

    The flattened `lengths` cut `indices` and `weights` into segments, which `permute` may repeat or leave out.
    `permuted_lengths_sum`, the size of the result, spares CUDA from waiting for the device.
    """
    checks.is_tensor("lengths", lengths)
    return _permute(
        permute, lengths if lengths.dim() == 1 else lengths.flatten(), indices, weights, permuted_lengths_sum
    )


def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    indices: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `permute_1D_sparse_data`, where `lengths` is `[features, batch]` and a segment covers one row of it."""
    checks.is_tensor("lengths", lengths)
    if lengths.dim() != 2:
        raise ValueError(f"lengths must have shape [features, batch], got {list(lengths.shape)}")
    return _permute(permute, lengths, indices, weights, permuted_lengths_sum)


def expand_into_jagged_permute(
    permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, output_size: int
) -> Tensor:
    """Where each item of a permuted jagged tensor comes from.

    `result[output_offsets[i] + j] = input_offsets[permute[i]] + j`, for each item j of segment i.
    """
    checks.is_tensor("permute", permute)
    checks.is_tensor("input_offsets", input_offsets)
    checks.is_tensor("output_offsets", output_offsets)
    return expansion.op(permute, input_offsets, output_offsets, _count("output_size", output_size))


def split_permute_cat(input: Tensor, indices: Tensor, batch_size: int, num_features: int, dims: int) -> Tensor:
    """Feature f of the result is feature `indices[f]` of `input`, seen as `[batch_size, num_features, dims]`.

    The result has the shape of `input`, or `[batch_size, len(indices) * dims]` if it has more or fewer features.
    """
    checks.is_tensor("input", input)
    checks.is_tensor("indices", indices)
    shape = _count("batch_size", batch_size), _count("num_features", num_features), _count("dims", dims)
    if input.numel() != shape[0] * shape[1] * shape[2]:
        raise ValueError(
            f"input must have batch_size * num_features * dims elements, {list(shape)}, got {list(input.shape)}"
        )
    result = features.forward_op(input.reshape(shape), indices)
    return result.view(input.shape) if indices.numel() == shape[1] else result.flatten(1)


def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    warning: Tensor,
    weights: Tensor | None = None,
) -> None:
    """Checks that `offsets` cut `indices` into T * B bags, and that each index is -1 or a row of its bag's table.

    Mode 0 (FATAL) raises and changes nothing. Mode 1 (WARNING) repairs the offsets and sets bad indices to 0, in
    place, and puts the number of faults in `warning`. Mode 2 (IGNORE) only repairs, and 3 (NONE) does nothing.
    """
    tensors = {"rows_per_table": rows_per_table, "indices": indices, "offsets": offsets, "warning": warning}
    for name, tensor in tensors.items():
        checks.is_tensor(name, tensor)
    if weights is not None:
        checks.is_tensor("weights", weights)
        checks.has_shape("weights", weights, indices.shape)
    if not isinstance(bounds_check_mode, numbers.Integral) or not FATAL <= int(bounds_check_mode) <= NONE:
        raise ValueError(f"bounds_check_mode must be 0, 1, 2 or 3, got {bounds_check_mode!r}")
    bounds.op(rows_per_table, indices, offsets, warning, int(bounds_check_mode))
