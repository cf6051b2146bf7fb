"""One block does it all, so a barrier is enough to order the reads of `progress` before its write."""

from hidet.lang import attrs, cast, f32, i32, i64, repeat, spatial, u32
from hidet.lang.cuda import syncthreads, threadIdx

from _hpex_kernels.delayed_scaling.maths import append, count_step, is_due, next_scale, store_scale, within
from _hpex_kernels.delayed_scaling.schedule import DUE, FROM_LARGEST, Problem, Schedule
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.reduce import WARP, reduce_lanes
from _hpex_kernels.lib.script import larger, script


def _in_turns(tasks: i64, workers: int):
    """The task mapping in which neighbouring workers take neighbouring tasks. The last turn may pass the end."""
    return repeat(cast(ceil_div(tasks, workers), i32)) * spatial(workers)


def update(problem: Problem, schedule: Schedule, target: Target):
    largest_in_warp = reduce_lanes(larger, WARP, u32)

    @script
    def largest(ring: ~u32, length: i64) -> u32:
        bits = u32(0)
        for place in _in_turns(length, WARP).on(threadIdx.x % WARP):
            if place < length:
                bits = larger(bits, ring[place])
        return largest_in_warp(bits)

    @script
    def update_scales(
        scales: ~f32,
        progress: ~i64,
        history: ~u32,
        newest: ~i32,
        used: ~f32,
        slots: i64,
        length: i64,
        forward_slots: i64,
        forward_limit: f32,
        backward_limit: f32,
        margin: i64,
        interval: i64,
        source: i64,
    ):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = schedule.warps * WARP
        updates = is_due(progress, interval)
        for slot in _in_turns(slots, schedule.warps).on(threadIdx.x // WARP):
            if slot < slots:
                bits, ring = u32(0), history + slot * length  # an amax of zero keeps the scale
                if updates:
                    bits = largest(ring, length) if source == FROM_LARGEST else ring[within(newest[slot], length)]
                if threadIdx.x % WARP == 0:
                    limit = forward_limit if slot < forward_slots else backward_limit
                    scale = next_scale(scales[slot], bits, source, limit, margin)
                    store_scale(scales + slot, used + slot, slots, scale)
        syncthreads()
        if threadIdx.x == 0:
            count_step(progress, updates)

    return [update_scales]


def record(problem: Problem, schedule: Schedule, target: Target):
    threads = schedule.warps * WARP

    @script
    def record_amaxes(
        history: ~f32,
        newest: ~i32,
        progress: ~i64,
        amaxes: ~f32,
        length: i64,
        measured: i64,
        first: i64,
        count: i64,
        due: i64,
    ):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = threads
        for number in _in_turns(count, threads).on(threadIdx.x):
            if number < count:
                slot = first + number
                append(history + slot * length, newest + slot, length, amaxes[number % measured])
        if threadIdx.x == 0:
            progress[DUE] = larger(progress[DUE], due)

    return [record_amaxes]
