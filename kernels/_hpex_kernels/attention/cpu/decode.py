"""Attention for a few query rows, where the time goes on reading the keys and values.

Both are read once for all the rows that share them.
A task is one split of the keys that one head has in sight; a second stage merges the splits.
"""

import math

from hidet.lang import cast, f32, grid, i32, i64, register_tensor, spatial

from _hpex_kernels.attention.cpu.decode_products import key_multiplier, tile_rows, value_adder
from _hpex_kernels.attention.cpu.fp8 import words_of
from _hpex_kernels.attention.cpu.masks import Mask
from _hpex_kernels.attention.cpu.scores import tangent
from _hpex_kernels.attention.cpu.softmax import NO_SCORE, OnlineSoftmax
from _hpex_kernels.attention.cpu_schedule import Decode
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel
from _hpex_kernels.lib.cpu.vector import first_lane, keep_first, maximum, splat, vec
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller


def build(problem: Problem, schedule: Decode, target: Target):
    lanes, rows, block_keys, value_head = target.lanes, problem.rows, schedule.block_keys, problem.value_head
    words, masks, floats = words_of(problem, target), Mask(problem, lanes), Elements("float32", lanes)
    softmax, pointer = OnlineSoftmax(problem, lanes, floats), words.elements.pointer
    padded_rows = ceil_div(rows, tile_rows(problem, schedule)) * tile_rows(problem, schedule)
    head_vectors, out_vectors, record = words.vectors(problem.head), ceil_div(value_head, lanes), problem.partial_floats
    top_at, total_at = record - 4, record - 3  # a record's last four floats follow its output
    stage_query, scaled, tanh = words.row_stager(problem.head), Parameters(problem), tangent(problem)
    multiply_keys, add_values = key_multiplier(problem, schedule, words), value_adder(problem, schedule, words)

    @script
    def attend_block(
        sums: ~vec,
        top: ~vec,
        total: ~vec,
        q: ~vec,
        k: pointer,
        v: pointer,
        mask: masks.pointer,
        k_step: i64,
        v_step: i64,
        next_k: pointer,
        mask_rows: ~i64,
        count: i32,
        scale: f32,
        cap: scaled.Cap,
    ):
        scores, products = register_tensor(vec, [padded_rows, block_keys // lanes]), register_tensor(vec, [rows])
        tops, decays = register_tensor(vec, [rows]), register_tensor(vec, [rows])
        for row in range(rows):
            tops[row] = splat(-math.inf)
        for j in range(ceil_div(count, lanes)):
            key = j * lanes
            multiply_keys(products, q, k + key * k_step, k_step, count - key, v + key * v_step, v_step)
            for row in range(rows):
                score = products[row] * scale
                if problem.capped:
                    score = tanh(products[row] * (scale / cap[0])) * cap[0]
                if masks.given:
                    score = masks.apply(score, mask + mask_rows[row] + key, count - key)
                scores[row, j] = keep_first(score, count - key, -math.inf)
                tops[row] = maximum(scores[row, j], tops[row])
        for row in range(rows):
            decays[row] = softmax.raise_top(top + row, tops[row])
        for row in range(rows):
            added = softmax.weigh(cast(~scores[row, 0], ~f32), ~scores[row, 0], ceil_div(count, lanes), top[row])
            total[row] = total[row] * decays[row] + added
        for row, j in grid(padded_rows - rows, block_keys // lanes):
            scores[rows + row, j] = splat(0.0)
        add_values(sums, decays, cast(scores, ~f32), v, v_step, count, next_k, k_step)

    @script
    def attention_decode(
        q: pointer,
        k: pointer,
        v: pointer,
        mask: masks.pointer,
        out: softmax.out_pointer,
        partials: ~f32,
        sinks: scaled.Sinks,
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
        scale: f32,
        splits: i64,
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        scales = scales_of(scale_pointers, scale_numbers)
        head_rows = cast(group * queries, i32)
        masked_rows = 1 if (mask_strides[1] | mask_strides[2]) == 0 else rows
        shape = [cast(batch, i32), cast(kv_heads, i32), ceil_div(head_rows, rows), cast(splits, i32)]
        for task in parallel(shape[0] * shape[1] * shape[2] * shape[3]):
            for b, kv_head, row_tile, split in spatial(*shape).on(task):
                staged, sums = (
                    register_tensor(vec, [padded_rows, head_vectors]),
                    register_tensor(vec, [rows, out_vectors]),
                )
                top, total = register_tensor(vec, [rows]), register_tensor(vec, [rows])
                mask_rows, out_rows = register_tensor(i64, [padded_rows]), register_tensor(i64, [padded_rows])
                first_row = row_tile * rows
                for r in range(padded_rows):
                    row = smaller(first_row + r, head_rows - 1)  # the last row fills up the last tile
                    index = [b, kv_head * group + row // queries, row % queries]
                    stage_query(~staged[r, 0], q + offset_at(index, q_strides))
                    mask_rows[r], out_rows[r] = offset_at(index, mask_strides), offset_at(index, out_strides)
                for r in range(rows):
                    top[r], total[r] = splat(NO_SCORE), splat(0.0)
                    if problem.sinks:
                        if split == 0:
                            head = kv_head * group + smaller(first_row + r, head_rows - 1) // queries
                            softmax.start_with(~top[r], ~total[r], sinks[0][head])
                    for j in range(out_vectors):
                        sums[r, j] = splat(0.0)

                reach = register_tensor(i32, [2])
                reach[0], reach[1] = 0, cast(keys, i32)
                if masks.given:
                    masks.narrow(reach, mask, mask_rows, masked_rows)
                vectors = cast(ceil_div(reach[1] - reach[0], lanes), i64)
                key = reach[0] + cast(vectors * split // splits, i32) * lanes
                end = smaller(reach[0] + cast(vectors * (split + 1) // splits, i32) * lanes, reach[1])
                while key < end:
                    count = smaller(end - key, i32(block_keys))
                    if not (masks.given and masks.hides(mask + key, mask_rows, 1, masked_rows, count)):
                        # After its last keys, a thread most likely goes on to the next head's first.
                        following = offset_at([b, kv_head, key + count], k_strides)
                        if key + count == reach[1]:
                            following = offset_at([b, kv_head + 1, reach[0]], k_strides)
                        block = [
                            k + offset_at([b, kv_head, key], k_strides),
                            v + offset_at([b, kv_head, key], v_strides),
                        ]
                        attend_block(
                            sums,
                            top,
                            total,
                            staged,
                            *block,
                            mask + key,
                            k_strides[2],
                            v_strides[2],
                            k + following,
                            mask_rows,
                            count,
                            scales.of_logits(scale),
                            *cap,
                        )
                    key += block_keys

                for r in range(smaller(head_rows - first_row, i32(rows))):
                    if splits == 1:
                        softmax.store_output(
                            out + out_rows[r], ~sums[r, 0], softmax.sum(~total[r]), 1.0, *scales.ending
                        )
                    else:
                        partial = (
                            partials
                            + (((b * kv_heads + kv_head) * head_rows + first_row + r) * splits + split) * record
                        )
                        for column, count in chunks(value_head, lanes):
                            floats.store(partial + column, sums[r, column // lanes], count)
                        partial[top_at], partial[total_at] = first_lane(top[r]), softmax.sum(~total[r])

    @script
    def merge_splits(
        out: softmax.out_pointer,
        partials: ~f32,
        scale_pointers: scaled.Pointers,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        out_strides: Strides,
        splits: i64,
        scale_numbers: scaled.Numbers,
    ):
        ending = scales_of(scale_pointers, scale_numbers).ending
        if splits > 1:  # so there are few heads, and one thread will do
            for b, head, query in grid(batch, kv_heads * group, queries):
                first = partials + ((b * kv_heads * group + head) * queries + query) * splits * record
                sums, top, total = register_tensor(vec, [out_vectors]), splat(NO_SCORE), splat(0.0)
                for j in range(out_vectors):
                    sums[j] = splat(0.0)
                for split in range(splits):
                    top = maximum(splat(first[split * record + top_at]), top)
                for split in range(splits):
                    partial = first + split * record
                    weight = softmax.exp(partial[top_at] - top)
                    total += weight * partial[total_at]
                    for column, count in chunks(value_head, lanes):
                        sums[column // lanes] += weight * floats.load(partial + column, count)
                row = [b, head, query]
                softmax.store_output(out + offset_at(row, out_strides), sums, first_lane(total), 1.0, *ending)

    return [attention_decode, merge_splits]
