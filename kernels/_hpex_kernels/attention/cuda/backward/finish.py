"""The last stages, which scale and round the sums that the key sweep left in scratch."""

from hidet.ir.expr import if_then_else
from hidet.ir.func import Function
from hidet.lang import attrs, cast, i32
from hidet.lang.cuda import blockIdx

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.script import script

_THREADS = 128


def finish_queries(layout: Layout) -> Function:
    tile_blocks = ceil_div(layout.dq.sums.tasks, _THREADS)

    @script
    def attention_backward_finish_dq(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = layout.tiles.query_tiles(call.sizes) * tile_blocks
        attrs.cuda.block_dim = _THREADS
        number, task = cast(blockIdx.x // tile_blocks, i32), blockIdx.x % tile_blocks * _THREADS + THREAD
        sequence, head, first_query = layout.locate_queries(call, number)
        rows = [call.dq.at(sequence, head, first_query), call.dq.stride, call.queries - first_query]
        layout.dq.finish(*rows, call.scales.of_dq(call.scale), layout.dq_sums(call, number), 1, 0, task)

    return attention_backward_finish_dq


def finish_keys(layout: Layout) -> Function:
    """Adds the splits in order. With one split the key sweep has written dk and dv, and this is not launched."""
    tiles, dk, dv = layout.tiles, layout.dk, layout.dv
    tile_blocks = ceil_div(max(dk.sums.tasks, dv.sums.tasks), _THREADS)

    @script
    def attention_backward_finish_dk_dv(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = if_then_else(call.splits > 1, tiles.key_tiles(call.sizes) * tile_blocks, 0)
        attrs.cuda.block_dim = _THREADS
        number, task = cast(blockIdx.x // tile_blocks, i32), blockIdx.x % tile_blocks * _THREADS + THREAD
        source, tile = number // ceil_div(call.keys, tiles.keys), number % ceil_div(call.keys, tiles.keys)
        own, rows = [source // call.kv_heads, source % call.kv_heads, tile * tiles.keys], call.keys - tile * tiles.keys
        partials, parts = layout.partials(call, source, tile, 0), [call.splits, tiles.partial_floats, task]
        dk.finish(call.dk.at(*own), call.dk.stride, rows, call.scales.of_dk(call.scale), partials, *parts)
        dv.finish(call.dv.at(*own), call.dv.stride, rows, layout.dv_factor(call), partials + dk.sums.floats, *parts)

    return attention_backward_finish_dk_dv
