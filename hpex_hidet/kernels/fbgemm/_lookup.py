"""Pooled lookups in a batch of embedding tables, under Gaudi's three names."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.embedding.forward import Lookup, forward_op
from hpex_hidet._ops.embedding.tables import tensor_of

_OUTPUT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}  # FBGEMM's SparseType


def _integer(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


def _as_tensor(name: str, values: Sequence[int] | Tensor, beside: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        checks.is_tensor(name, values)
        return values
    if torch.compiler.is_compiling() or type(beside) is not Tensor:
        # A traced graph makes this anew at each call, and only on the host can the op read it without waiting.
        return torch.tensor(values, dtype=torch.int64, device="cpu")
    try:
        words = array("q", list(values))
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{name} must be a tensor or a list of 64-bit integers: {error}") from None
    return tensor_of(words.tobytes(), beside.device)


def _lookup(
    host_weights: Tensor,
    weights_offsets: Sequence[int] | Tensor,
    D_offsets: Sequence[int] | Tensor,
    total_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    *,
    kernel_mode: Sequence[int] | Tensor | None = None,
    indice_weights: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    checks.is_tensor("host_weights", host_weights)
    checks.is_tensor("indices", indices)
    checks.is_tensor("offsets", offsets)
    if (pooling := _integer("pooling_mode", pooling_mode)) not in (0, 1):
        raise ValueError(f"pooling_mode must be 0 for the sum or 1 for the mean, got {pooling_mode}")
    layout = _as_tensor("weights_offsets", weights_offsets, indices), _as_tensor("D_offsets", D_offsets, indices)
    modes = None if kernel_mode is None else _as_tensor("kernel_mode", kernel_mode, indices)
    settings = _integer("total_D", total_D), bool(pooling), dtype or host_weights.dtype
    # Each of the two leads to the other where it must. Starting with the likely one saves a detour.
    may_learn = torch.is_grad_enabled() and (host_weights.requires_grad or indice_weights is not None)
    call = Lookup.apply if may_learn else forward_op
    output: Tensor = call(host_weights, indice_weights, indices, offsets, *layout, modes, *settings)
    return output


def split_embedding_codegen_lookup_function(
    host_weights: Tensor,
    weights_offsets: Sequence[int] | Tensor,
    D_offsets: Sequence[int] | Tensor,
    total_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    kernel_mode: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """Pools a bag of rows for each table and sample, into `[batch, total_D]` in the dtype of `host_weights`.

    Table t starts at element `weights_offsets[t]` of the flat `host_weights`, and fills the columns from `D_offsets[t]`
    to `D_offsets[t + 1]`. With `i = t * batch + b`, its bag for sample b is `indices[offsets[i]:offsets[i + 1]]`, or
    just `indices[i]` where `kernel_mode[t]` is 0. `pooling_mode` is 0 for the sum and 1 for the mean.
    The index -1 adds nothing. `host_weights` gets a dense gradient.
    """
    common = host_weights, weights_offsets, D_offsets, total_D, indices, offsets, pooling_mode
    return _lookup(*common, kernel_mode=kernel_mode)


def _lookup_as_fbgemm(
    common: tuple[Any, ...],
    indice_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    gradient_clipping: bool,
    output_dtype: int,
) -> Tensor:
    if (dtype := _OUTPUT_DTYPES.get(_integer("output_dtype", output_dtype))) is None:
        raise ValueError(f"output_dtype must be 0 for float32, 1 for float16 or 5 for bfloat16, got {output_dtype}")
    if indice_weights is not None:
        checks.is_tensor("indice_weights", indice_weights)
    if torch.is_grad_enabled():
        if gradient_clipping and getattr(common[0], "requires_grad", False):
            raise ValueError("gradient_clipping must be False, as no update is fused; clip host_weights.grad instead")
        if feature_requires_grad is not None and indice_weights is not None and indice_weights.requires_grad:
            raise ValueError("feature_requires_grad must be None, as every table's indice_weights get their gradient")
    return _lookup(*common, indice_weights=indice_weights, dtype=dtype)


def split_embedding_codegen_lookup_sgd_function_hpu(
    host_weights: Tensor,
    weights_placements: object,
    weights_offsets: Sequence[int] | Tensor,
    D_offsets: Sequence[int] | Tensor,
    total_D: int,
    max_D: object,
    hash_size_cumsum: object,
    total_hash_size_bits: object,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    gradient_clipping: bool,
    max_gradient: object,
    stochastic_rounding: object,
    learning_rate: object = 0,
    output_dtype: int = 0,
) -> Tensor:
    """The same lookup with FBGEMM's arguments. As on Gaudi it updates nothing: give `host_weights` to an optimizer.

    Each row is multiplied by its entry of `indice_weights`, which gets a gradient too. `output_dtype` is 0 for float32,
    1 for float16 and 5 for bfloat16. The arguments typed `object` have no meaning here.
    """
    common = host_weights, weights_offsets, D_offsets, total_D, indices, offsets, pooling_mode
    return _lookup_as_fbgemm(common, indice_weights, feature_requires_grad, gradient_clipping, output_dtype)


def split_embedding_codegen_lookup_adagrad_function_hpu(
    host_weights: Tensor,
    weights_placements: object,
    weights_offsets: Sequence[int] | Tensor,
    D_offsets: Sequence[int] | Tensor,
    total_D: int,
    max_D: object,
    hash_size_cumsum: object,
    total_hash_size_bits: object,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    gradient_clipping: bool,
    max_gradient: object,
    stochastic_rounding: object,
    momentum1_host: object,
    momentum1_placements: object,
    momentum1_offsets: object,
    learning_rate: object = 0,
    eps: object = 0.0,
    output_dtype: int = 0,
) -> Tensor:
    """As `split_embedding_codegen_lookup_sgd_function_hpu`. It neither reads nor changes Adagrad's state."""
    common = host_weights, weights_offsets, D_offsets, total_D, indices, offsets, pooling_mode
    return _lookup_as_fbgemm(common, indice_weights, feature_requires_grad, gradient_clipping, output_dtype)
