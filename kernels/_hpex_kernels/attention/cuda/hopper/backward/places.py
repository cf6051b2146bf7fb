"""The key sweep's shared memory: the keys' side, the queries' sides, dS twice, the outboxes, works and barriers."""

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, i32

from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.backward.work import Work
from _hpex_kernels.attention.cuda.hopper.work_pipe import WorkPipe
from _hpex_kernels.attention.cuda_backward_schedule import ROW_NOTE_BYTES
from _hpex_kernels.attention.hopper_schedule import OUTBOX_BYTES, WORK_BYTES, HopperSweep
from _hpex_kernels.lib.cuda.hopper.pipe import Pipe
from _hpex_kernels.lib.cuda.shared_tile import Index, SharedTile, shared_at
from _hpex_kernels.lib.script import script


class Places:
    """A consumer may write a step's dS while the other still reads the last step's, but no further ahead."""

    def __init__(self, layout: Layout, sweep: HopperSweep):
        self._layout, tiles, barriers = layout, layout.tiles, sweep.barrier_start(layout.problem)
        self.slopes = SharedTile(layout.problem.dtype, tiles.keys, tiles.rows)
        self.key_pipe = keys = Pipe(0, 2 * layout.keys.bytes, 1, barriers, tiles.warps)
        side_bytes = sweep.side_bytes(layout.problem)
        self.query_pipe = queries = Pipe(keys.end, side_bytes, tiles.stages, keys.barriers_end, tiles.warps)
        self.keys, self.values = 0, layout.keys.bytes
        readers = tiles.warps + 1  # with the loader
        self.works = works = WorkPipe(
            len(Work._fields), self.outbox(tiles.warps), WORK_BYTES, queries.barriers_end, readers
        )

        @script
        def prepare_pipes():
            keys.prepare()
            queries.prepare()
            works.prepare()

        self.prepare_pipes = prepare_pipes

    def queries(self, turn: Expr) -> Expr:
        return self.query_pipe.place(turn)

    def grads(self, turn: Expr) -> Expr:
        return self.queries(turn) + self._layout.queries.bytes

    def notes(self, turn: Expr) -> Expr:
        return self.grads(turn) + self._layout.grads.bytes

    def note(self, turn: Expr, field: int, query: Expr) -> Expr:
        return shared_at(self.notes(turn), f32)[self._layout.note_index(field, query)]

    def spans(self, turn: Expr) -> Expr:
        return self.notes(turn) + self._layout.tiles.rows * ROW_NOTE_BYTES

    def slopes_start(self, turn: Expr) -> Expr:
        return self.query_pipe.end + cast(turn % 2, i32) * self.slopes.bytes

    def outbox(self, warp: Index) -> Index:
        return self.query_pipe.end + 2 * self.slopes.bytes + warp * OUTBOX_BYTES
