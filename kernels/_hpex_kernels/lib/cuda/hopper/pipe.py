"""A ring of slots in shared memory, which a producer fills and consumers empty. Two mbarriers guard each slot."""

from hidet.ir.expr import Expr
from hidet.lang import asm, cast, i32, u32

from _hpex_kernels.lib.cuda.shared_tile import shared_address
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import SLOT_BARRIER_BYTES

_TRY_WAIT = "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"


@script
def _initialise(barrier: u32, arrivals: i32):
    asm("mbarrier.init.shared::cta.b64 [%0], %1;", inputs=[barrier, arrivals], is_volatile=True, memory_fence=True)


@script
def _arrive(barrier: u32):
    asm("mbarrier.arrive.shared::cta.b64 _, [%0];", inputs=[barrier], is_volatile=True, memory_fence=True)


@script
def _arrive_expecting(barrier: u32, size: i32):
    instruction = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    asm(instruction, inputs=[barrier, size], is_volatile=True, memory_fence=True)


@script
def _await_phase(barrier: u32, parity: u32):
    has_passed = u32(0)
    while has_passed == 0:
        asm(_TRY_WAIT, outputs=[has_passed], inputs=[barrier, parity], is_volatile=True, memory_fence=True)


class Pipe:
    """Both sides count their turns from 0, through all of a block's tiles. Turn t has slot `t % slots`.

        one thread    `prepare`, then `proxy_fence` and a barrier of the block
        producer      `claim(turn, bytes)`, and bulk copies of so many bytes to `place(turn)`, which tell `filled(turn)`
        consumer      `await_filled(turn)`, and when the warp is done with the slot, `release(turn)`

    `readers` counts the releases that free a slot. Where several `writers` fill it by other means, each calls
    `await_free`, writes, and calls `proxy_fence` and `publish`. A `claim` counts as one writer.
    """

    def __init__(self, start: int, slot_bytes: int, slots: int, barriers: int, readers: int, writers: int = 1):
        self._start, self._slot_bytes, self._slots, self._barriers = start, slot_bytes, slots, barriers
        self.end, self.barriers_end = start + slots * slot_bytes, barriers + slots * SLOT_BARRIER_BYTES

        @script
        def prepare():
            for slot in unrolled(slots):
                _initialise(self.filled(slot), writers)
                _initialise(self._freed(slot), readers)

        @script
        def await_free(turn: u32):
            """The phase before an mbarrier's first counts as complete, so the first round does not wait."""
            _await_phase(self._freed(turn), (turn // slots + 1) % 2)

        @script
        def claim(turn: u32, size: i32):
            await_free(turn)
            _arrive_expecting(self.filled(turn), size)

        @script
        def publish(turn: u32):
            _arrive(self.filled(turn))

        @script
        def await_filled(turn: u32):
            _await_phase(self.filled(turn), turn // slots % 2)

        @script
        def release(turn: u32):
            """One lane speaks for the warp, so the lanes must have met since they last used the slot."""
            if LANE == 0:
                _arrive(self._freed(turn))

        self.prepare, self.await_free, self.claim, self.publish = prepare, await_free, claim, publish
        self.await_filled, self.release = await_filled, release

    def _slot(self, turn: Expr) -> Expr:
        return cast(turn % self._slots, i32)

    def place(self, turn: Expr) -> Expr:
        return self._start + self._slot(turn) * self._slot_bytes

    def filled(self, turn: Expr) -> Expr:
        return shared_address(self._barriers + self._slot(turn) * SLOT_BARRIER_BYTES)

    def _freed(self, turn: Expr) -> Expr:
        return self.filled(turn) + SLOT_BARRIER_BYTES // 2
