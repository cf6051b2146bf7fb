"""Gaudi's `hpex.kernels.fbgemm`: the sparse path of a recommendation model."""

from hpex_hidet.kernels.fbgemm._lookup import (
    split_embedding_codegen_lookup_adagrad_function_hpu,
    split_embedding_codegen_lookup_function,
    split_embedding_codegen_lookup_sgd_function_hpu,
)
from hpex_hidet.kernels.fbgemm._permutes import (
    bounds_check_indices,
    expand_into_jagged_permute,
    permute_1D_sparse_data,
    permute_2D_sparse_data,
    split_permute_cat,
)

__all__ = [
    "bounds_check_indices",
    "expand_into_jagged_permute",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "split_embedding_codegen_lookup_adagrad_function_hpu",
    "split_embedding_codegen_lookup_function",
    "split_embedding_codegen_lookup_sgd_function_hpu",
    "split_permute_cat",
]
