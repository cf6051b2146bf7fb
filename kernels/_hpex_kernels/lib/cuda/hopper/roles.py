"""A block's first warpgroup is the producer, which starts the copies. The others are consumers, and multiply."""

from hidet.ir.func import Function
from hidet.lang import asm, boolean, i32, u32

from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.script import primitive, script
from _hpex_kernels.lib.tiling import WARPGROUP

_from_first_lane = primitive("from_first_lane", [i32], i32, "__shfl_sync(0xffffffffu, a, 0, 32)")

_REGISTERS = {2: (40, 232), 3: (32, 160)}  # of a producer's thread and a consumer's, by the number of consumers
_FIRST_OWN_BARRIER, _FIRST_TURN_BARRIER = 1, 4
FREE_BARRIER = 7
"""The first named barrier that a kernel may use for itself."""


@script
def warp_number() -> i32:
    """The shuffle shows ptxas that all lanes agree, so descriptors and addresses can stay in uniform registers."""
    return _from_first_lane(THREAD // WARP)


@script
def is_elected() -> boolean:
    """True in one lane, always the same. The whole warp must call it."""
    chosen = u32(0)
    asm("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}", outputs=[chosen], is_volatile=True)
    return chosen != 0


def fenced(instruction: str) -> Function:
    """An instruction with no operands, which the compiler moves no access to memory across."""

    @script
    def run():
        asm(instruction, is_volatile=True, memory_fence=True)

    return run


proxy_fence = fenced("fence.proxy.async.shared::cta;")
"""Each thread that has written shared memory calls it, before the barrier after which TMA or `wgmma` uses that."""


@script
def wait_at_barrier(number: i32, threads: i32):
    asm("bar.sync %0, %1;", inputs=[number, threads], is_volatile=True, memory_fence=True)


@script
def arrive_at_barrier(number: i32, threads: i32):
    asm("bar.arrive %0, %1;", inputs=[number, threads], is_volatile=True, memory_fence=True)


@script
def sync_consumer(consumer: i32):
    """A barrier of one consumer's four warps."""
    wait_at_barrier(_FIRST_OWN_BARRIER + consumer, WARPGROUP)


class Roles:
    """`become_producer` gives up registers and `become_consumer` takes them. They must open the two arms of one `if`,
    in a kernel with `min_blocks` of 1, or ptxas ignores them."""

    def __init__(self, consumers: int, registers: tuple[int, int] | None = None):
        self.threads = WARPGROUP * (1 + consumers)
        if consumers == 1 and not registers:  # an even share is plenty
            self.become_producer = self.become_consumer = fenced("")
            return
        few, many = registers or _REGISTERS[consumers]
        self.become_producer = fenced(f"setmaxnreg.dec.sync.aligned.u32 {few};")
        self.become_consumer = fenced(f"setmaxnreg.inc.sync.aligned.u32 {many};")


class Turns:
    """Has the consumers use the tensor cores in turn, so that one's products run during the others' scalar work.

    Each calls `begin`, then `take` and `give` equally often, and then `end`.
    """

    def __init__(self, consumers: int, are_taken: bool = True):
        @script
        def take(consumer: i32):
            if are_taken:
                wait_at_barrier(_FIRST_TURN_BARRIER + consumer, 2 * WARPGROUP)

        @script
        def give(consumer: i32):
            following = 0 if consumer == consumers - 1 else consumer + 1
            if are_taken:
                arrive_at_barrier(_FIRST_TURN_BARRIER + following, 2 * WARPGROUP)

        @script
        def begin(consumer: i32):
            if consumer == consumers - 1:
                give(consumer)

        @script
        def end(consumer: i32):
            if consumer == 0:
                take(consumer)

        self.begin, self.take, self.give, self.end = begin, take, give, end
