"""The parameters of every program of this family.

    a, b                               pointers to their dtypes
    a_scale, b_scale, bias, addend     pointers to their dtypes, null if absent
    out                                dense, `[batches, rows, columns]`, unless the problem is `in_place`
    partials                           ~f32, dense, `[splits, batches, rows, columns]`; null unless split
    scale                              f32
    batches, rows, columns, depth      i64, at most 2**30 each; only the depth can be 0
    batch_sizes                        BatchSizes
    a_layout, ..., addend_layout       a Layout for each of the first six, in their order
    task_rows, task_columns, workers   i64, for the CPU
    splits                             i64, for CUDA: the blocks that share each tile's depth, none of them idle

A term of the epilogue has the output's shape, with a stride of 0 wherever it is broadcast. Its column stride is 0 or 1.
On CUDA the operands' dense axes start at multiples of 16 bytes, and zeros follow them up to the next one.
"""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64, meta

from _hpex_kernels.lib.rows import offset_at

BatchSizes = meta.types([i64] * 2)
"""The sizes of the inner two of three batch axes, the innermost first."""
Layout = meta.types([i64] * 5)
"""In elements: the strides of a matrix's rows and columns, then those of the batch axes, the innermost first."""


def matrix_offset(batch: Expr, batch_sizes: Sequence[Expr], layout: Sequence[Expr]) -> Expr:
    inner, middle = (cast(size, i32) for size in batch_sizes)
    return offset_at((batch % inner, batch // inner % middle, batch // inner // middle), layout[2:])
