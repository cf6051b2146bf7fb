"""Several blocks may share a tile's depth. Each leaves its sums in `partials`, and a second stage finishes them.

A layer is one split of one matrix: the first split of every matrix, then the second, and so on.
"""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, grid, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.gemm.cuda.terms import terms_of
from _hpex_kernels.gemm.parameters import BatchSizes, Layout, matrix_offset
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.script import script, smaller, unrolled

_THREADS = 128


def share_finder(problem: Problem, stage_terms: int) -> Function:
    """`find(batch, first, count, layer, batches, depth, splits)` gives a layer's matrix and terms, in whole stages."""

    @script
    def find_share(batch: ~i32, first: ~i32, count: ~i32, layer: i32, batches: i32, depth: i32, splits: i32):
        batch[0], first[0], count[0] = layer, 0, depth
        if problem.split:
            share = ceil_div(ceil_div(depth, stage_terms), splits) * stage_terms
            batch[0], first[0] = layer % batches, layer // batches * share
            count[0] = smaller(share, depth - first[0])

    return find_share


def summing_stage(problem: Problem) -> Function:
    """A thread adds up the splits of one piece of output, in their order."""
    lanes = access_lanes(problem.output) if problem.aligned else 1
    floats, outputs = Elements("float32", lanes), Elements(problem.output, lanes)
    a_scales, b_scales, biases, addends = terms_of(problem, lanes)

    @script
    def sum_splits(
        a_scale: a_scales.pointer,
        b_scale: b_scales.pointer,
        bias: biases.pointer,
        addend: addends.pointer,
        out: outputs.pointer,
        partials: ~f32,
        scale: f32,
        batches: i64,
        rows: i64,
        columns: i64,
        batch_sizes: BatchSizes,
        a_scale_layout: Layout,
        b_scale_layout: Layout,
        bias_layout: Layout,
        addend_layout: Layout,
        splits: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(batches * rows * columns, _THREADS * lanes)
        attrs.cuda.block_dim = _THREADS
        # Only a result of fewer tiles than multiprocessors is split, so 32 bits count its elements.
        place, size = (blockIdx.x * _THREADS + THREAD) * lanes, batches * rows * columns
        if place < size:
            values, more = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
            floats.load(values, partials + place)
            for earlier in grid(cast(splits, i32) - 1, attrs="u4"):
                floats.load(more, partials + (earlier + 1) * size + place)
                for i in unrolled(lanes):
                    values[i] += more[i]

            line, column = place // cast(columns, i32), place % cast(columns, i32)
            batch, row = line // cast(rows, i32), line % cast(rows, i32)
            my_a_scale = a_scale + matrix_offset(batch, batch_sizes, a_scale_layout)
            my_b_scale = b_scale + matrix_offset(batch, batch_sizes, b_scale_layout)
            my_bias = bias + matrix_offset(batch, batch_sizes, bias_layout)
            my_addend = (out if problem.in_place else addend) + matrix_offset(batch, batch_sizes, addend_layout)
            for i in unrolled(lanes):
                values[i] *= scale
            a_scales.apply(values, my_a_scale, row, column, *a_scale_layout)
            b_scales.apply(values, my_b_scale, row, column, *b_scale_layout)
            biases.apply(values, my_bias, row, column, *bias_layout)
            addends.apply(values, my_addend, row, column, *addend_layout)
            if problem.in_place:
                outputs.store(my_addend + row * addend_layout[0] + column, values)
            else:
                outputs.store(out + place, values)

    return sum_splits
