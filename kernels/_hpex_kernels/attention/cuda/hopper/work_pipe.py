"""One warp, the dealer, finds the block's work and tells the others. So they cannot disagree on a number of steps."""

from hidet.ir.expr import Expr
from hidet.lang import boolean, cast, i32, u32
from hidet.lang.cuda import shfl_sync, syncwarp

from _hpex_kernels.attention.hopper_schedule import WORK_BYTES, WORK_SLOTS
from _hpex_kernels.lib.cuda.hopper.pipe import Pipe
from _hpex_kernels.lib.cuda.reduce import WHOLE_WARP
from _hpex_kernels.lib.cuda.shared_tile import shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.script import script, unrolled

DEALER, LOADER, CLEANER = range(3)
"""Warps of the producer's warpgroup."""
_NO_MORE = -1


def agreed(value: Expr) -> Expr:
    """Shows ptxas that all lanes have this value, so that what depends on it can stay in uniform registers."""
    return shfl_sync(WHOLE_WARP, value, 0)


class WorkPipe:
    """A work is `count` integers, of which the first is not negative, and perhaps an annex. Whole warps call these.

    dealer     `reserve(number)`, fill the `annex(number)`, `post(fields, number)`; and in the end `close(number)`
    reader     `while take(fields, number)`, and when it is done with the annex, `release(number)`
    """

    def __init__(self, count: int, start: int, slot_bytes: int, barriers: int, readers: int):
        assert count * i32.nbytes <= WORK_BYTES
        self._pipe = pipe = Pipe(start, slot_bytes, WORK_SLOTS, barriers, readers)
        self.prepare, self.barriers_end = pipe.prepare, pipe.barriers_end

        @script
        def reserve(number: i32):
            pipe.await_free(cast(number, u32))

        @script
        def post(fields: ~i32, number: i32):
            syncwarp()
            if LANE == 0:
                for i in unrolled(count):
                    self._field(number, i)[0] = fields[i]
                pipe.publish(cast(number, u32))

        @script
        def close(number: i32):
            reserve(number)
            syncwarp()
            if LANE == 0:
                self._field(number, 0)[0] = _NO_MORE
                pipe.publish(cast(number, u32))

        @script
        def take(fields: ~i32, number: i32) -> boolean:
            pipe.await_filled(cast(number, u32))
            for i in unrolled(count):
                fields[i] = agreed(self._field(number, i)[0])
            return fields[0] != _NO_MORE

        @script
        def release(number: i32):
            syncwarp()
            pipe.release(cast(number, u32))

        self.reserve, self.post, self.close, self.take, self.release = reserve, post, close, take, release

    def _field(self, number: Expr, index: Expr | int) -> Expr:
        return shared_at(self._pipe.place(cast(number, u32)) + index * i32.nbytes, i32)

    def annex(self, number: Expr) -> Expr:
        return self._pipe.place(cast(number, u32)) + WORK_BYTES
