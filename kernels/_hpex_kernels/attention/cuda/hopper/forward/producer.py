"""The warps that fill the pipes: the loader starts the copies, and with spans the cleaner amends one of each work.

The copy engine brings whole tiles, so a work's first may hold values that no query sees. Their weight of 0 would not
hide a NaN. So that tile's arrival is told to the cleaner, which zeroes them and then tells the consumers.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, register_tensor, u8, u32
from hidet.lang.cuda import syncwarp

from _hpex_kernels.attention.cuda.hopper.forward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.forward.work import Work
from _hpex_kernels.attention.cuda.hopper.maps import heads_copy
from _hpex_kernels.attention.cuda.hopper.zeros import zero_chunk
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.hopper.roles import is_elected, proxy_fence
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import CONSUMER_ROWS


def _work_loader(problem: Problem, tiles: HopperTiles, layout: Layout) -> Function:
    queries, keys, values, unclean = layout.query_pipe, layout.key_pipe, layout.value_pipe, layout.unclean_pipe
    query_copy, key_copy, value_copy = (heads_copy(tile) for tile in (layout.queries, layout.keys, layout.values))

    def corner(work: Work, step: Expr) -> list[Expr | int]:
        return [0, work.first_key + step * tiles.keys, work.kv_head, work.sequence]

    @script
    def load_queries(q_map: ~u8, number: u32, fields: ~i32):
        work = Work.at(fields, problem)
        queries.claim(number, tiles.consumers * layout.queries.bytes)
        for consumer in unrolled(tiles.consumers):
            start, row = layout.own_place(number, consumer), work.first_query + consumer * CONSUMER_ROWS
            query_copy.load(start, q_map, queries.filled(number), 0, row, work.head, work.sequence)

    @script
    def load_keys(k_map: ~u8, turn: u32, step: i32, fields: ~i32):
        keys.claim(turn, layout.keys.bytes)
        key_copy.load(keys.place(turn), k_map, keys.filled(turn), *corner(Work.at(fields, problem), step))

    @script
    def load_values(v_map: ~u8, number: u32, turn: u32, step: i32, fields: ~i32):
        arrival = values.filled(turn)
        if problem.spans and step == 0:
            values.await_free(turn)
            unclean.claim(number, layout.values.bytes)
            arrival = unclean.filled(number)
        else:
            values.claim(turn, layout.values.bytes)
        value_copy.load(values.place(turn), v_map, arrival, *corner(Work.at(fields, problem), step))

    @script
    def load_work(q_map: ~u8, k_map: ~u8, v_map: ~u8, number: u32, first_turn: u32, fields: ~i32):
        """Keys run a step ahead of values, as the consumers use them."""
        steps = Work.at(fields, problem).steps
        load_keys(k_map, first_turn, 0, fields)
        load_queries(q_map, number, fields)
        for step in range(steps):
            turn = first_turn + cast(step, u32)
            if step + 1 < steps:
                load_keys(k_map, turn + u32(1), step + 1, fields)
            load_values(v_map, number, turn + u32(1), step, fields)

    return load_work


def loader_loop(problem: Problem, tiles: HopperTiles, layout: Layout) -> Function:
    load_work = _work_loader(problem, tiles, layout)

    @script
    def load(q_map: ~u8, k_map: ~u8, v_map: ~u8):
        fields, number, turn = register_tensor(i32, [Work.size(problem)]), 0, u32(0)
        while layout.works.take(fields, number):
            layout.works.release(number)
            if is_elected():
                load_work(q_map, k_map, v_map, cast(number, u32), turn, fields)
            syncwarp()
            number += 1
            turn += cast(Work.at(fields, problem).steps, u32)

    return load


def cleaner_loop(problem: Problem, layout: Layout) -> Function:
    tile, values, unclean = layout.values, layout.value_pipe, layout.unclean_pipe

    @script
    def zero_first_rows(start: i32, rows: i32):
        """The swizzle keeps each row of a panel together."""
        offset = LANE * CHUNK
        while offset < rows * tile.pitch:
            for panel in unrolled(tile.panels):
                zero_chunk(shared_at(start + panel * tile.rows * tile.pitch + offset, u8))
            offset += WARP * CHUNK

    @script
    def clean():
        fields, number, turn = register_tensor(i32, [Work.size(problem)]), 0, u32(1)
        work = Work.at(fields, problem)
        while layout.works.take(fields, number):
            layout.works.release(number)
            unclean.await_filled(cast(number, u32))
            zero_first_rows(values.place(turn), work.strays)
            proxy_fence()
            syncwarp()
            if LANE == 0:
                values.publish(turn)
            unclean.release(cast(number, u32))
            number += 1
            turn += cast(work.steps, u32)

    return clean
