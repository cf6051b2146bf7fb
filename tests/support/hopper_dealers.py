"""Programs in which attention's dealers for sm_90a deal as they do in their kernels, and a second warp lists the work.

The compile worker builds them, as it does the kernels.
"""

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u16
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.backward import work as backward_work
from _hpex_kernels.attention.cuda.hopper.forward import work as forward_work
from _hpex_kernels.attention.cuda.hopper.work_pipe import WorkPipe
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.script import script

_SLOT_BYTES = 2048
_BARRIERS, _SHARED_BYTES = 2 * _SLOT_BYTES, 3 * _SLOT_BYTES


def _lister(works, count):
    @script
    def list_works(table: ~f32):
        """`table[0]` counts its rows, which follow: the block, and the first five fields of a work."""
        fields, number = register_tensor(i32, [count]), 0
        while works.take(fields, number):
            works.release(number)
            if THREAD == 32:  # the emulator runs one block at a time
                row = table + 1 + 6 * cast(table[0], i32)
                table[0], row[0] = table[0] + 1.0, blockIdx.x
                for i in range(5):
                    row[1 + i] = fields[i]
            number += 1

    return list_works


def forward(problem, tiles, target):
    count = forward_work.Work.size(problem)
    works = WorkPipe(count, 0, _SLOT_BYTES, _BARRIERS, readers=1)
    deal, list_works = forward_work.dealer_loop(problem, tiles, works), _lister(works, count)

    @script
    def dealer(table: ~f32, spans: ~i32, out: ~u16, batch: i64, kv_heads: i64, group: i64, queries: i64, keys: i64):
        attrs.cuda.grid_dim = forward_work.blocks(tiles, [batch, kv_heads, group, queries, keys])
        attrs.cuda.block_dim = 64
        attrs.cuda.dynamic_smem_bytes = _SHARED_BYTES
        if THREAD == 0:
            works.prepare()
        syncthreads()
        if THREAD < 32:
            deal(spans, 2 * queries, 0, 2, out, 0, 0, 0, table, batch, kv_heads, group, queries, keys)
        else:
            list_works(table)

    return [dealer]


def backward(problem, sweep, target):
    """The table is passed as `dscores`."""
    layout, count = Layout(problem, sweep.tiles, target), len(backward_work.Work._fields)
    works = WorkPipe(count, 0, _SLOT_BYTES, _BARRIERS, readers=1)
    deal, list_works = backward_work.dealer_loop(layout, sweep.persistent, works), _lister(works, count)

    @script
    def dealer(arguments: layout.Parameters):
        attrs.cuda.grid_dim = backward_work.blocks(sweep, named(arguments))
        attrs.cuda.block_dim = 64
        attrs.cuda.dynamic_smem_bytes = _SHARED_BYTES
        if THREAD == 0:
            works.prepare()
        syncthreads()
        if THREAD < 32:
            deal(*arguments)
        else:
            list_works(named(arguments).dscores)

    return [dealer]
