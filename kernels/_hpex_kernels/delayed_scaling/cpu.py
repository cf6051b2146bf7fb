"""One thread does it all."""

from hidet.lang import f32, i32, i64, u32

from _hpex_kernels.delayed_scaling.maths import append, count_step, is_due, next_scale, store_scale, within
from _hpex_kernels.delayed_scaling.schedule import DUE, FROM_LARGEST, Problem, Schedule
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.script import larger, script


def update(problem: Problem, schedule: Schedule, target: Target):
    @script
    def largest(ring: ~u32, length: i64) -> u32:
        bits = u32(0)
        for place in range(length):
            bits = larger(bits, ring[place])
        return bits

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
        updates = is_due(progress, interval)
        for slot in range(slots):
            scale, ring = scales[slot], history + slot * length
            if updates:
                bits = largest(ring, length) if source == FROM_LARGEST else ring[within(newest[slot], length)]
                limit = forward_limit if slot < forward_slots else backward_limit
                scale = next_scale(scale, bits, source, limit, margin)
            store_scale(scales + slot, used + slot, slots, scale)
        count_step(progress, updates)

    return [update_scales]


def record(problem: Problem, schedule: Schedule, target: Target):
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
        for number in range(count):
            slot = first + number
            append(history + slot * length, newest + slot, length, amaxes[number % measured])
        progress[DUE] = larger(progress[DUE], due)

    return [record_amaxes]
