"""Attention's backward pass on the CPU.

A task takes one head of keys, and every `splits`-th block of the rows that share it. A block's dQ is finished at once.
dK and dV are summed in the task's own part of `scratch`, and a second stage adds up the splits, in a fixed order.
A sink has no value, so its dS is `-P * mean`, which a third stage sums over the rows of each head.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, f64, grid, i32, i64, register_tensor, spatial

from _hpex_kernels.attention.cpu.gradients import INVERSE, MEAN, NOTES, TOP, Gradients
from _hpex_kernels.attention.cpu.rows import FIELDS, INDEX, position, row_describer
from _hpex_kernels.attention.cpu_schedule import Blocks
from _hpex_kernels.attention.maths import AMAX_DS, Parameters, raise_amax, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of, thread_count
from _hpex_kernels.lib.cpu.vector import add, first_lane, reduce_lanes, splat, vec
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller


@script
def _clear(vectors: ~vec, rows: i32, row_vectors: i32):
    for row in range(rows):
        for j in range(row_vectors):
            vectors[cast(row, i64) * row_vectors + j] = splat(0.0)


def _row_storer(elements: Elements, width: int, lanes: int):
    @script
    def store_row(row: elements.pointer, sums: ~vec, parts: i32, part_vectors: i64, scale: f32):
        for column, count in chunks(width, lanes):
            total = sums[column // lanes]
            for part in range(parts - 1):
                total += sums[(part + 1) * part_vectors + column // lanes]
            elements.store(row + column, total * scale, count)

    return store_row


def _note_taker(elements: Elements, width: int, lanes: int):
    total = reduce_lanes(add, lanes)

    @script
    def take_notes(notes: ~f32, statistics: ~f32, grad: elements.pointer, out: elements.pointer):
        products = splat(0.0)
        for column, count in chunks(width, lanes):
            products += elements.load(grad + column, count) * elements.load(out + column, count)
        notes[TOP], notes[INVERSE], notes[MEAN] = statistics[0], statistics[1], total(~products)

    return take_notes


def _sink_stage(problem: Problem, elements: Elements, take_notes: Function) -> Function:
    exp = exponential(EXACT_DEGREE["float32"])

    @script
    def sum_sink_gradients(
        out: elements.pointer,
        statistics: ~f32,
        grad: elements.pointer,
        sinks: Parameters(problem).SinksAndGradients,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        out_strides: Strides,
        grad_strides: Strides,
    ):
        logits, dsinks = sinks
        for head in parallel(cast(kv_heads * group, i32)):
            notes, total = register_tensor(f32, [NOTES]), f64(0.0)
            for sequence, query in grid(batch, queries):
                row, index = (sequence * kv_heads * group + head) * queries + query, [sequence, head, query]
                rows = [grad + offset_at(index, grad_strides), out + offset_at(index, out_strides)]
                take_notes(notes, statistics + 2 * row, *rows)
                if notes[INVERSE] != 0.0:
                    total -= first_lane(exp(splat(logits[head] - notes[TOP]))) * notes[INVERSE] * notes[MEAN]
            dsinks[head] = cast(total, f32)

    return sum_sink_gradients


def build(problem: Problem, blocks: Blocks, target: Target):
    rows, block_rows, steps = blocks.tile_rows, blocks.block_rows, Gradients(problem, blocks, target)
    elements, pointer = steps.words.elements, steps.words.elements.pointer
    head_vectors, value_vectors = steps.query_panels.row_vectors, steps.grad_panels.row_vectors
    assert (head_vectors + value_vectors) * target.lanes == blocks.key_floats(problem)
    store_head, store_value = (_row_storer(elements, width, target.lanes) for width in problem[1:3])
    describe_rows, take_notes = row_describer(problem, rows), _note_taker(elements, problem.value_head, target.lanes)
    scaled, largest_size = Parameters(problem), reduce_lanes(larger_size, target.lanes)

    def sums_of(scratch: Expr, task: Expr, keys: Expr) -> list[Expr]:
        """Where a task's dK and dV start, and the distance to the next task's."""
        room = blocks.key_room(keys)
        size = room * (head_vectors + value_vectors)
        return [cast(scratch, ~vec) + task * size, cast(scratch, ~vec) + task * size + room * head_vectors, size]

    @script
    def attention_backward(
        q: pointer,
        k: pointer,
        v: pointer,
        mask: steps.scores.mask.pointer,
        out: pointer,
        spans: ~i32,
        seed: ~i64,
        statistics: ~f32,
        grad: pointer,
        dq: pointer,
        dk: pointer,
        dv: pointer,
        dscores: ~f32,
        scratch: ~f32,
        sinks: scaled.SinksAndGradients,
        scale_pointers: scaled.Pointers,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        keys: i64,
        q_strides: Strides,
        k_strides: Strides,
        v_strides: Strides,
        mask_strides: Strides,
        out_strides: Strides,
        span_strides: Strides,
        scale: f32,
        threshold: i64,
        boost: f32,
        grad_strides: Strides,
        dq_strides: Strides,
        dk_strides: Strides,
        dv_strides: Strides,
        splits: i64,
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        scales = scales_of(scale_pointers, scale_numbers)
        sources, head_rows, parts = cast(batch * kv_heads, i32), cast(group * queries, i32), cast(splits, i32)
        turns = ceil_div(ceil_div(head_rows, block_rows), parts)
        turn_rows = ceil_div(ceil_div(head_rows, rows), turns * parts) * rows
        for task in parallel(sources * parts, uneven=True):
            for source, split in spatial(sources, parts).on(task):
                sums = sums_of(scratch, task, keys)[:2]
                _clear(sums[0], blocks.key_room(keys), head_vectors + value_vectors)
                for turn in range(turns):
                    # Causal blocks grow longer, so the splits take them back and forth.
                    first_row = (turn * parts + (parts - 1 - split if turn % 2 == 1 else split)) * turn_rows
                    count = larger(smaller(head_rows - first_row, turn_rows), 0)
                    records, strips = register_tensor(i64, [block_rows * FIELDS]), ceil_div(count, rows)
                    sizes = [kv_heads, group, queries, keys]
                    describe_rows(records, source, first_row, count, *sizes, spans, *span_strides, *mask_strides)

                    staged_q = register_tensor(vec, [block_rows, steps.keys.row_vectors])
                    staged_grad = register_tensor(vec, [block_rows, steps.values.row_vectors])
                    notes = register_tensor(f32, [block_rows, NOTES])
                    for r in range(strips * rows):
                        index, row_statistics = position(records, r), statistics + 2 * records[r * FIELDS + INDEX]
                        row_grad = grad + offset_at(index, grad_strides)
                        steps.keys.stage_row(~staged_q[r, 0], q + offset_at(index, q_strides))
                        steps.values.stage_row(~staged_grad[r, 0], row_grad)
                        take_notes(~notes[r, 0], row_statistics, row_grad, out + offset_at(index, out_strides))
                        if problem.is_scaled:
                            notes[r, MEAN] = scales.stored_delta(notes[r, MEAN])

                    row_sums = register_tensor(vec, [block_rows, head_vectors])
                    _clear(row_sums, strips * rows, head_vectors)
                    head = [source // kv_heads, source % kv_heads, 0]
                    kv = [k + offset_at(head, k_strides), k_strides[2], v + offset_at(head, v_strides), v_strides[2]]
                    own = [mask, notes, records, strips, scales.of_logits(scale)]
                    dice = [seed[0] if problem.dropout else 0, threshold, boost]
                    block = [row_sums, sums[0], sums[1], dscores, staged_q, staged_grad]
                    if problem.is_scaled:
                        ds_sizes = splat(0.0)
                        steps.differentiate_block(*block, *kv, *own, *cap, *dice, ~ds_sizes)
                        raise_amax(scales.amaxes + AMAX_DS, largest_size(~ds_sizes) * scales.of_ds)
                    else:
                        steps.differentiate_block(*block, *kv, *own, *cap, *dice)
                    for r in range(count):
                        finished = [~row_sums[r, 0], 1, 0, scales.of_dq(scale)]
                        store_head(dq + offset_at(position(records, r), dq_strides), *finished)

    @script
    def sum_splits(
        dk: pointer,
        dv: pointer,
        scratch: ~f32,
        scale_pointers: scaled.Pointers,
        batch: i64,
        kv_heads: i64,
        keys: i64,
        scale: f32,
        dk_strides: Strides,
        dv_strides: Strides,
        splits: i64,
        scale_numbers: scaled.Numbers,
    ):
        scales = scales_of(scale_pointers, scale_numbers)
        for worker in parallel(thread_count):
            for row in share_of(batch * kv_heads * keys, thread_count).on(worker):
                source, key = row // keys, row % keys
                if source < batch * kv_heads:
                    index, sums = [source // kv_heads, source % kv_heads, key], sums_of(scratch, source * splits, keys)
                    of_dk, of_dv = [splits, sums[2], scales.of_dk(scale)], [splits, sums[2], scales.of_dv]
                    store_head(dk + offset_at(index, dk_strides), sums[0] + key * head_vectors, *of_dk)
                    store_value(dv + offset_at(index, dv_strides), sums[1] + key * value_vectors, *of_dv)

    return [attention_backward, sum_splits, *([_sink_stage(problem, elements, take_notes)] if problem.sinks else [])]
