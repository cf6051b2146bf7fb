"""The gradient of the sinks. A sink has no value, so its dS is `-P * delta`, and the notes have all that it needs."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import DELTA, RECIPROCAL, TOP, Layout
from _hpex_kernels.attention.cuda.softmax import exponential, in_units
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.reduce import WARP, add, reduce_lanes
from _hpex_kernels.lib.cuda.shared_tile import THREAD, shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.script import script

_WARPS = 16


def sink_gradients(layout: Layout) -> Function:
    """A block sums the rows of one head, in a fixed order."""
    problem, tile_rows, threads = layout.problem, layout.tiles.rows, _WARPS * WARP
    exp, warp_sum = exponential(problem), reduce_lanes(add, WARP)

    @script
    def attention_backward_sinks(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = call.sizes.kv_heads * call.sizes.group
        attrs.cuda.block_dim = threads
        attrs.cuda.dynamic_smem_bytes = 4 * _WARPS
        head, rows, total = cast(blockIdx.x, i32), cast(call.sizes.batch, i32) * call.queries, 0.0
        sink = in_units(problem, call.sinks[head])
        for turn in range(ceil_div(rows, threads)):
            row = turn * threads + THREAD
            if row < rows:
                query = row % call.queries
                notes = layout.notes(call, layout.query_tile(call, row // call.queries, head, query // tile_rows))
                own = query % tile_rows
                weight = exp(sink - notes[layout.note_index(TOP, own)]) * notes[layout.note_index(RECIPROCAL, own)]
                total -= weight * notes[layout.note_index(DELTA, own)]
        total, by_warp = warp_sum(total), shared_at(0, f32)
        if LANE == 0:
            by_warp[THREAD // WARP] = total
        syncthreads()
        total = 0.0
        if LANE < _WARPS:
            total = by_warp[LANE]
        total = warp_sum(total)
        if THREAD == 0:
            dsinks = call.dsinks
            dsinks[head] = total

    return attention_backward_sinks
