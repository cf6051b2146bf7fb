"""One pass of a stable radix sort on CUDA. A block takes one run of the entries, and has a thread for each digit."""

from hidet.ir.expr import Expr, bitwise_not
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, shared_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, shfl_sync, syncthreads, syncwarp, threadIdx

from _hpex_kernels.embedding.schedule import CUDA_DIGIT_BITS, CudaSort, SortProblem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.atomics import fetch_add
from _hpex_kernels.lib.cuda.reduce import WARP, WHOLE_WARP, count_bits, lowest_bit, vote
from _hpex_kernels.lib.script import script, unrolled

_DIGITS = 1 << CUDA_DIGIT_BITS
_WARPS = _DIGITS // WARP
_PADDING = i64(-1)  # has the last digit, and so stays at the end of its tile


def _digit(entry: Expr, shift: Expr) -> Expr:
    return cast(entry >> cast(shift, i32), i32) & _DIGITS - 1


@script
def _sum_before(count: i32, total: ~i32) -> i32:
    """The sum of the earlier threads' counts. That of the whole block is added to `total`."""
    of_warp, lane, through_mine = shared_tensor(i32, [_WARPS]), threadIdx.x % WARP, count
    for level in unrolled(5):
        earlier = shfl_sync(WHOLE_WARP, through_mine, (lane - (1 << level)) & WARP - 1)
        through_mine += earlier if lane >= 1 << level else 0
    if lane == WARP - 1:
        of_warp[threadIdx.x // WARP] = through_mine
    syncthreads()
    for warp in unrolled(_WARPS):
        through_mine += of_warp[warp] if warp < threadIdx.x // WARP else 0
        total[0] += of_warp[warp]
    syncthreads()  # the next call overwrites `of_warp`
    return through_mine - count


@script
def _rank_in_warp(digit: i32, seen: ~i32) -> i32:
    """How many entries with this digit the warp has met before mine. `seen` counts them, from call to call."""
    alike, lane = WHOLE_WARP, threadIdx.x % WARP
    for bit in unrolled(CUDA_DIGIT_BITS):
        is_set = (digit >> bit & 1) == 1
        with_bit = vote(is_set)
        alike = alike & (with_bit if is_set else bitwise_not(with_bit))
    before = seen[digit]
    syncwarp()
    if lane == lowest_bit(alike):
        seen[digit] = before + count_bits(alike)
    syncwarp()
    return before + count_bits(alike & (u32(1) << cast(lane, u32)) - u32(1))


def _tile_mover(problem: SortProblem, schedule: CudaSort):
    items, tile = schedule.items, schedule.tile

    @script
    def move_tile(
        entries: ~i64, scales: ~f32, count: i32, sorted_entries: ~i64, sorted_scales: ~f32, shift: i64, next_slot: ~i32
    ):
        """Sorts the tile in shared memory first, so that the entries of each digit leave together."""
        of_warp, moves = shared_tensor(i32, [_WARPS, _DIGITS]), shared_tensor(i32, [_DIGITS])
        staged, staged_scales = shared_tensor(i64, [tile]), shared_tensor(f32, [tile if problem.scaled else 1])
        mine, ranks = register_tensor(i64, [items]), register_tensor(i32, [items])
        my_warp, my_digit = threadIdx.x // WARP, threadIdx.x
        first = my_warp * WARP * items + threadIdx.x % WARP

        for i in unrolled(items):
            mine[i] = entries[first + i * WARP] if first + i * WARP < count else _PADDING
        for warp in unrolled(_WARPS):
            of_warp[warp, my_digit] = 0
        syncthreads()
        for i in unrolled(items):
            ranks[i] = _rank_in_warp(_digit(mine[i], shift), ~of_warp[my_warp, 0])
        syncthreads()

        with_digit, unused = 0, 0
        for warp in unrolled(_WARPS):
            with_digit += of_warp[warp, my_digit]
        slot = _sum_before(with_digit, ~unused)
        moves[my_digit] = next_slot[0] - slot
        next_slot[0] += with_digit
        for warp in unrolled(_WARPS):
            slot += of_warp[warp, my_digit]
            of_warp[warp, my_digit] = slot - of_warp[warp, my_digit]
        syncthreads()

        for i in unrolled(items):
            slot = of_warp[my_warp, _digit(mine[i], shift)] + ranks[i]
            staged[slot] = mine[i]
            if problem.scaled and first + i * WARP < count:
                staged_scales[slot] = scales[first + i * WARP]
        syncthreads()
        for at in (repeat(items, attrs="u") * spatial(_DIGITS)).on(threadIdx.x):
            if at < count:
                slot = at + moves[_digit(staged[at], shift)]
                sorted_entries[slot] = staged[at]
                if problem.scaled:
                    sorted_scales[slot] = staged_scales[at]

    return move_tile


def sort_by_digit(problem: SortProblem, schedule: CudaSort, target: Target):
    """`counts` has a row of `workers` for each digit, and then the rows' totals."""
    tile, move_tile = schedule.tile, _tile_mover(problem, schedule)

    def tiles_of_block(total: Expr, workers: Expr):
        tiles = ceil_div(total, tile)
        first, end = (cast(tiles * block // workers, i32) for block in (blockIdx.x, blockIdx.x + 1))
        return [first, end]

    @script
    def count_digits(
        entries: ~i64,
        scales: ~f32,
        sorted_entries: ~i64,
        sorted_scales: ~f32,
        counts: ~i32,
        total: i64,
        shift: i64,
        digits: i64,
        workers: i64,
    ):
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = _DIGITS
        seen, mine = shared_tensor(i32, [_DIGITS]), register_tensor(i64, [schedule.items])
        seen[threadIdx.x] = 0
        syncthreads()
        first, end = tiles_of_block(total, workers)
        for step in range(end - first):
            start = (first + step) * tile + threadIdx.x
            for i in unrolled(schedule.items):
                mine[i] = entries[start + i * _DIGITS] if start + i * _DIGITS < total else _PADDING
            for i in unrolled(schedule.items):
                if mine[i] != _PADDING:
                    fetch_add(~seen[_digit(mine[i], shift)], 1)
        syncthreads()
        counts[threadIdx.x * workers + blockIdx.x] = seen[threadIdx.x]

    @script
    def sum_counts(counts: ~i32, workers: i64):
        attrs.cuda.grid_dim = _DIGITS
        attrs.cuda.block_dim = _DIGITS
        row, so_far = counts + blockIdx.x * workers, 0
        for step in range(ceil_div(workers, _DIGITS)):
            worker, earlier_steps = step * _DIGITS + threadIdx.x, so_far
            before = _sum_before(row[worker] if worker < workers else 0, ~so_far)
            if worker < workers:
                row[worker] = earlier_steps + before
        if threadIdx.x == 0:
            counts[_DIGITS * workers + blockIdx.x] = so_far

    @script
    def move_entries(
        entries: ~i64,
        scales: ~f32,
        sorted_entries: ~i64,
        sorted_scales: ~f32,
        counts: ~i32,
        total: i64,
        shift: i64,
        workers: i64,
    ):
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = _DIGITS
        unused = 0
        next_slot = _sum_before(counts[_DIGITS * workers + threadIdx.x], ~unused)
        next_slot += counts[threadIdx.x * workers + blockIdx.x]
        first, end = tiles_of_block(total, workers)
        for step in range(end - first):
            start = (first + step) * tile
            left = cast(total, i32) - start
            move_tile(entries + start, scales + start, left, sorted_entries, sorted_scales, shift, ~next_slot)

    return [count_digits, sum_counts, move_entries]
