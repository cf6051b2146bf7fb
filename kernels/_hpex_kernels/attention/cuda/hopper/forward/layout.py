"""The forward kernel's shared memory: the pipes of queries, keys, values and works, and then their barriers."""

from hidet.ir.expr import Expr
from hidet.lang import u32

from _hpex_kernels.attention.cuda.hopper.forward.work import Work
from _hpex_kernels.attention.cuda.hopper.work_pipe import WorkPipe
from _hpex_kernels.attention.cuda_schedule import padded
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.hopper.pipe import Pipe
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS


class Layout:
    """Keys and values have a pipe each, as a tile of keys is free a step before its values are.

    Values take the turn after their keys', so the two tiles that a consumer uses together have one slot and one phase.
    """

    def __init__(self, problem: Problem, tiles: HopperTiles):
        widths = padded(problem.head), padded(problem.value_head)
        self.queries, self.outputs = (SharedTile(problem.dtype, CONSUMER_ROWS, width) for width in widths)
        self.keys, self.values = (SharedTile(problem.dtype, tiles.keys, width) for width in widths)
        self._consumer_bytes, warps = tiles.consumer_bytes(problem), tiles.consumers * CONSUMER_WARPS

        # Only the thread that stores a consumer's output releases its queries' place.
        slot_bytes, barriers = tiles.consumers * self._consumer_bytes, tiles.barrier_start(problem)
        self.query_pipe = queries = Pipe(0, slot_bytes, tiles.query_stages, barriers, readers=tiles.consumers)
        self.key_pipe = keys = Pipe(queries.end, self.keys.bytes, tiles.stages, queries.barriers_end, warps)
        self.value_pipe = values = Pipe(keys.end, self.values.bytes, tiles.stages, keys.barriers_end, warps)
        readers = warps + (2 if problem.spans else 1)  # with the loader and the cleaner
        self.works = works = WorkPipe(
            Work.size(problem), values.end, tiles.work_bytes(problem), values.barriers_end, readers
        )
        # Only barriers: those of the values that are on their way to the cleaner.
        self.unclean_pipe = unclean = Pipe(0, 0, 1, works.barriers_end, readers=1)

        @script
        def prepare_pipes():
            queries.prepare()
            keys.prepare()
            values.prepare()
            values.publish(u32(0))  # this turn goes by unused
            for _warp in unrolled(warps):
                values.release(u32(0))
            works.prepare()
            if problem.spans:
                unclean.prepare()

        self.prepare_pipes = prepare_pipes

    def own_place(self, turn: Expr, consumer: Expr) -> Expr:
        """Of a consumer's queries, and later of its output."""
        return self.query_pipe.place(turn) + consumer * self._consumer_bytes
