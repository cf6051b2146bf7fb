"""dq without atomics. A block keeps a tile of queries and meets the keys in order, which repeats two products.

Shared memory holds dS, `stages` times the keys' side, and the queries' side.
"""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, register_tensor
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.attention.cuda.backward.call import for_sweep, named
from _hpex_kernels.attention.cuda.backward.step import Step, await_copies
from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.attention.dropout import RUN_KEYS
from _hpex_kernels.lib.script import script, smaller

_SLOPES = 0


def _sweeper(step: Step) -> Function:
    layout, problem, tiles = step.layout, step.layout.problem, step.layout.tiles
    first_side = layout.weights.bytes
    last_side = first_side + (tiles.stages - 1) * tiles.key_bytes(problem)
    query_side = last_side + tiles.key_bytes(problem)
    differentiate = step.differentiator(_SLOPES)
    add_dq = layout.dq.tile.product(layout.weights, layout.keys, transposed=False)

    @script
    def sweep(sums: layout.dq.part.type, sequence: i32, head: i32, tile: i32, arguments: layout.Parameters):
        call = named(arguments)
        kv_head, first_query, key, end, side = head // call.group, tile * tiles.rows, 0, call.keys, first_side
        if problem.causal:
            end = smaller(end, smaller(first_query + tiles.rows, call.queries))
        if problem.spans:
            hull = layout.hull(call, layout.query_tile(call, sequence, head, tile))
            key, end = hull[0] - hull[0] % RUN_KEYS, hull[1]

        if key < end:
            step.fetch_queries(query_side, sequence, head, tile, *arguments)
            step.fetch_keys(side, sequence, kv_head, key, *arguments)
        while key < end:
            next_side, next_key = first_side + last_side - side, key + tiles.keys
            await_copies()
            if tiles.stages == 2 and next_key < end:
                step.fetch_keys(next_side, sequence, kv_head, next_key, *arguments)
            differentiate(query_side, side, sequence, head, kv_head, first_query, key, *arguments)
            add_dq(sums, _SLOPES, side)
            if tiles.stages == 1 and next_key < end:
                syncthreads()
                step.fetch_keys(next_side, sequence, kv_head, next_key, *arguments)
            side, key = next_side, next_key

    return sweep


def query_sweep(step: Step) -> Function:
    layout, problem, tiles = step.layout, step.layout.problem, step.layout.tiles
    dq, sweep, find_work = layout.dq, _sweeper(step), work_finder(problem)

    @script
    def attention_backward_queries(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = tiles.query_tiles(call.sizes)
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = 1  # or ptxas would spill to fit two
        attrs.cuda.dynamic_smem_bytes = tiles.query_sweep_bytes(problem)
        index, member = cast(blockIdx.x, i32) // call.group, cast(blockIdx.x, i32) % call.group
        sources, source, tile = call.sizes.batch * call.kv_heads, 0, 0
        find_work(~source, ~tile, index, sources, layout.tiles_a_head(call), call.keys)
        sequence, head = source // call.kv_heads, source % call.kv_heads * call.group + member

        sums, first_query = register_tensor(f32, dq.part.shape), tile * tiles.rows
        dq.part.clear(sums)
        sweep(sums, sequence, head, tile, *for_sweep(arguments))
        rows = [call.dq.at(sequence, head, first_query), call.dq.stride, call.queries - first_query]
        dq.write(*rows, call.scales.of_dq(call.scale), sums)

    return attention_backward_queries
