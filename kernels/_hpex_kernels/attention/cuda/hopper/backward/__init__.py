"""The backward pass's key sweep on sm_90a. The producer streams queries and dO past each consumer's 64 keys."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, i32, meta, register_tensor, u8, u32
from hidet.lang.cuda import syncthreads, syncwarp

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.backward.consumer import consumer_loop
from _hpex_kernels.attention.cuda.hopper.backward.places import Places
from _hpex_kernels.attention.cuda.hopper.backward.work import Work, advancer, blocks, dealer_loop
from _hpex_kernels.attention.cuda.hopper.maps import heads_copy, heads_map
from _hpex_kernels.attention.cuda.hopper.work_pipe import DEALER, LOADER
from _hpex_kernels.attention.hopper_schedule import HopperSweep
from _hpex_kernels.lib.cuda.hopper.copies import load_run
from _hpex_kernels.lib.cuda.hopper.products import WARP_ROWS
from _hpex_kernels.lib.cuda.hopper.roles import Roles, is_elected, proxy_fence, warp_number
from _hpex_kernels.lib.cuda.shared_tile import THREAD, SharedTile
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.tiling import CONSUMER_WARPS

_Maps = meta.types([~u8] * 4)


def _loader_loop(layout: Layout, places: Places) -> Function:
    key_copy, query_copy, advance = heads_copy(layout.keys), heads_copy(layout.queries), advancer(layout)
    keys, queries, note_bytes = places.key_pipe, places.query_pipe, layout.tiles.note_bytes(layout.problem)

    @script
    def load_keys(k_map: ~u8, v_map: ~u8, turn: u32, fields: ~i32):
        work = Work.at(fields)
        keys.claim(turn, 2 * layout.keys.bytes)
        key_copy.load(places.keys, k_map, keys.filled(turn), 0, work.first_key, work.kv_head, work.sequence)
        key_copy.load(places.values, v_map, keys.filled(turn), 0, work.first_key, work.kv_head, work.sequence)

    @script
    def load_queries(q_map: ~u8, grad_map: ~u8, turn: u32, fields: ~i32, arguments: layout.Parameters):
        call, work = named(arguments), Work.at(fields)
        corner = [0, work.tile * layout.tiles.rows, work.head, work.sequence]
        notes = layout.notes(call, layout.query_tile(call, work.sequence, work.head, work.tile))
        queries.claim(turn, 2 * layout.queries.bytes + note_bytes)
        query_copy.load(places.queries(turn), q_map, queries.filled(turn), *corner)
        query_copy.load(places.grads(turn), grad_map, queries.filled(turn), *corner)
        load_run(places.notes(turn), notes, note_bytes, queries.filled(turn))
        advance(fields, *arguments)

    @script
    def load_work(maps: _Maps, number: u32, turn: u32, fields: ~i32, arguments: layout.Parameters):
        """The first queries go ahead of the keys, as their place is free sooner."""
        q_map, k_map, v_map, grad_map = maps
        steps = Work.at(fields).steps
        if steps > 0:
            load_queries(q_map, grad_map, turn, fields, *arguments)
            load_keys(k_map, v_map, number, fields)
        else:  # no query sees these keys
            keys.await_free(number)
            keys.publish(number)
        for step in range(steps - 1):
            load_queries(q_map, grad_map, turn + cast(step + 1, u32), fields, *arguments)

    @script
    def load(maps: _Maps, arguments: layout.Parameters):
        fields, number, turn = register_tensor(i32, [len(Work._fields)]), 0, u32(0)
        while places.works.take(fields, number):
            places.works.release(number)
            if is_elected():
                load_work(*maps, cast(number, u32), turn, fields, *arguments)
            syncwarp()
            number += 1
            turn += cast(Work.at(fields).steps, u32)

    return load


def key_sweep(layout: Layout, sweep: HopperSweep) -> Function:
    problem, places = layout.problem, Places(layout, sweep)
    roles, outgoing = Roles(consumers=2, registers=(24, 240)), SharedTile(problem.dtype, WARP_ROWS, sweep.width)
    deal, load = dealer_loop(layout, sweep.persistent, places.works), _loader_loop(layout, places)
    consume = consumer_loop(layout, places, outgoing)

    @script
    def attention_backward_keys(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = blocks(sweep, call)
        attrs.cuda.block_dim = roles.threads
        attrs.cuda.min_blocks = 1
        attrs.cuda.dynamic_smem_bytes = sweep.shared_bytes(problem)
        query_rows = [call.sizes.batch, call.sizes.kv_heads * call.sizes.group, call.sizes.queries]
        key_rows = [call.sizes.batch, call.sizes.kv_heads, call.sizes.keys]
        q_map = heads_map(layout.queries, *call.q, query_rows, problem.head)
        grad_map = heads_map(layout.grads, *call.grad, query_rows, problem.value_head)
        k_map = heads_map(layout.keys, *call.k, key_rows, problem.head)
        v_map = heads_map(layout.values, *call.v, key_rows, problem.value_head)
        dk_map = heads_map(outgoing, *call.dk, key_rows, problem.head)
        dv_map = heads_map(outgoing, *call.dv, key_rows, problem.value_head)
        if THREAD == 0:
            places.prepare_pipes()
            proxy_fence()
        syncthreads()

        warp = warp_number()
        if warp < CONSUMER_WARPS:
            roles.become_producer()
            if warp == DEALER:
                deal(*arguments)
            elif warp == LOADER:
                load(q_map, k_map, v_map, grad_map, *arguments)
        else:
            roles.become_consumer()
            consume(dk_map, dv_map, warp - CONSUMER_WARPS, *arguments)

    return attention_backward_keys
