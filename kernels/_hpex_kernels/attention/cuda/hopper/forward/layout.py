"""The forward kernel's shared memory: three pipes, and then their barriers."""

from hidet.ir.expr import Expr

from _hpex_kernels.attention.cuda_schedule import padded
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.hopper.pipe import Pipe
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS


class Layout:
    """Keys and values have a pipe each, as a tile of keys is free a step before its values are."""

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

        @script
        def prepare_pipes():
            queries.prepare()
            keys.prepare()
            values.prepare()

        self.prepare_pipes = prepare_pipes

    def own_place(self, turn: Expr, consumer: Expr) -> Expr:
        """Of a consumer's queries, and later of its output."""
        return self.query_pipe.place(turn) + consumer * self._consumer_bytes
