"""Attention for a few query rows, where the time goes on reading the keys and values.

Both are read in place, once for all the rows that share them. While one is multiplied the other is prefetched.
A task is one split of one head's keys; a second stage merges the splits.
"""

import math

from hidet.lang import cast, f32, grid, i32, i64, meta, register_tensor, spatial

from _hpex_kernels.attention.cpu.masks import Mask
from _hpex_kernels.attention.cpu.softmax import NO_SCORE, OnlineSoftmax
from _hpex_kernels.attention.cpu_schedule import Decode
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, in_registers, parallel
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.transpose import lane_summer
from _hpex_kernels.lib.cpu.vector import first_lane, keep_first, maximum, pin, prefetch, splat, vec
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller

_CACHE_LINE = 64


def _tile_rows(problem: Problem, schedule: Decode) -> int:
    """The rows in equal tiles, each small enough to leave two accumulators a row."""
    return ceil_div(problem.rows, ceil_div(problem.rows, schedule.accumulators // 2))


def _row_prefetcher(problem: Problem, words: Words, width: int):
    line = _CACHE_LINE // ITEM_BYTES[problem.dtype]

    @script
    def prefetch_row(row: words.elements.pointer):
        for i in in_registers(ceil_div(width, line)):
            prefetch(row + i * line)

    return prefetch_row


def _key_multiplier(problem: Problem, schedule: Decode, words: Words):
    """A function for the products of every row with a vector's worth of keys, of which `count` exist."""
    lanes, rows, head_vectors = words.lanes, _tile_rows(problem, schedule), words.vectors(problem.head)
    row_tiles, keys = ceil_div(problem.rows, rows), 4 if 4 * rows + 4 <= schedule.accumulators else 2
    sum_each, prefetch_value = lane_summer(lanes), _row_prefetcher(problem, words, problem.value_head)
    pointer = words.elements.pointer

    @script
    def multiply_keys(products: ~vec, q: ~vec, k: pointer, k_step: i64, count: i32, v: pointer, v_step: i64):
        unsummed = register_tensor(vec, [row_tiles * rows, lanes])
        for step in range(lanes // keys):
            key_rows = [k + smaller(step * keys + j, count - 1) * k_step for j in range(keys)]
            for j in in_registers(keys):
                prefetch_value(v + (step * keys + j) * v_step)
            for row_tile in range(row_tiles):
                tile, held = register_tensor(vec, [rows, keys]), register_tensor(vec, [keys])
                for i, j in in_registers(rows, keys):
                    tile[i, j] = splat(0.0)
                for channel, channels in chunks(problem.head, words.vector_items):
                    for n in meta.range(keys):
                        held[n] = pin(words.load(key_rows[n] + channel, channels))
                    for i in in_registers(rows):
                        query = pin(q[(row_tile * rows + i) * head_vectors + channel // words.vector_items])
                        for j in in_registers(keys):
                            tile[i, j] = words.multiply_add(tile[i, j], query, held[j])
                for i, j in in_registers(rows, keys):
                    unsummed[row_tile * rows + i, step * keys + j] = tile[i, j]
        for row in range(problem.rows):
            products[row] = sum_each(~unsummed[row, 0])

    return multiply_keys


def _value_adder(problem: Problem, schedule: Decode, words: Words):
    """A function for `sums = sums * decays + weights @ values`, over `count` keys."""
    lanes, rows, values = words.lanes, _tile_rows(problem, schedule), words.elements
    row_tiles, out_vectors = ceil_div(problem.rows, rows), ceil_div(problem.value_head, lanes)
    vectors = min(8 if rows == 1 else 4 if 4 * rows + 4 <= schedule.accumulators else 2, out_vectors)
    passes, line = row_tiles * ceil_div(out_vectors, vectors), _CACHE_LINE // ITEM_BYTES[problem.dtype]
    key_lines = ceil_div(problem.head, line)
    lines_a_pass = ceil_div(key_lines, passes)

    @script
    def add_values(
        sums: ~vec,
        decays: ~vec,
        weights: ~f32,
        v: values.pointer,
        v_step: i64,
        count: i32,
        next_k: values.pointer,
        k_step: i64,
    ):
        for row_tile in range(row_tiles):
            for column, columns in chunks(problem.value_head, vectors * lanes):
                tile, held = register_tensor(vec, [rows, vectors]), register_tensor(vec, [vectors])
                for i, j in in_registers(rows, vectors):
                    tile[i, j] = splat(0.0)
                # Every pass fetches its share of the next keys, so that memory is busy throughout.
                this_pass = row_tile * (passes // row_tiles) + column // (vectors * lanes)
                fetched = next_k + this_pass * key_lines // passes * line
                for key in range(count):
                    for n in in_registers(lines_a_pass):
                        prefetch(fetched + key * k_step + n * line)
                    for j in in_registers(vectors):
                        held[j] = pin(values.load(v + key * v_step + column + j * lanes, columns - j * lanes))
                    for i, j in in_registers(rows, vectors):
                        tile[i, j] += held[j] * weights[(row_tile * rows + i) * schedule.block_keys + key]
                for i, j in in_registers(rows, vectors):
                    row, vector = row_tile * rows + i, column // lanes + j
                    if row < problem.rows and vector < out_vectors:
                        sums[row * out_vectors + vector] = sums[row * out_vectors + vector] * decays[row] + tile[i, j]

    return add_values


def build(problem: Problem, schedule: Decode, target: Target):
    lanes, rows, block_keys, value_head = target.lanes, problem.rows, schedule.block_keys, problem.value_head
    words, masks, floats = Words(problem.dtype, target), Mask(problem, lanes), Elements("float32", lanes)
    softmax, pointer = OnlineSoftmax(problem, lanes, floats), words.elements.pointer
    padded_rows = ceil_div(rows, _tile_rows(problem, schedule)) * _tile_rows(problem, schedule)
    head_vectors, out_vectors, record = words.vectors(problem.head), ceil_div(value_head, lanes), problem.partial_floats
    stage_query = words.row_stager(problem.head)
    multiply_keys, add_values = _key_multiplier(problem, schedule, words), _value_adder(problem, schedule, words)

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
        mask_rows: ~i64,
        count: i32,
        scale: f32,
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
        add_values(sums, decays, cast(scores, ~f32), v, v_step, count, k + block_keys * k_step, k_step)

    @script
    def attention_decode(
        q: pointer,
        k: pointer,
        v: pointer,
        mask: masks.pointer,
        out: pointer,
        partials: ~f32,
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
    ):
        head_rows, split_keys = cast(group * queries, i32), cast(ceil_div(keys, splits * lanes) * lanes, i32)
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
                    for j in range(out_vectors):
                        sums[r, j] = splat(0.0)

                key, end = split * split_keys, smaller((split + 1) * split_keys, cast(keys, i32))
                while key < end:
                    count = smaller(end - key, i32(block_keys))
                    if not (masks.given and masks.hides(mask + key, mask_rows, 1, rows, count)):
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
                            mask_rows,
                            count,
                            scale,
                        )
                    key += block_keys

                for r in range(smaller(head_rows - first_row, i32(rows))):
                    if splits == 1:
                        softmax.store_output(out + out_rows[r], ~sums[r, 0], softmax.sum(~total[r]), 1.0)
                    else:
                        partial = (
                            partials
                            + (((b * kv_heads + kv_head) * head_rows + first_row + r) * splits + split) * record
                        )
                        for column, count in chunks(value_head, lanes):
                            floats.store(partial + column, sums[r, column // lanes], count)
                        partial[record - 4], partial[record - 3] = first_lane(top[r]), softmax.sum(~total[r])

    @script
    def merge_splits(
        out: pointer,
        partials: ~f32,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        out_strides: Strides,
        splits: i64,
    ):
        if splits > 1:  # so there are few heads, and one thread will do
            for b, head, query in grid(batch, kv_heads * group, queries):
                first = partials + ((b * kv_heads * group + head) * queries + query) * splits * record
                sums, top, total = register_tensor(vec, [out_vectors]), splat(NO_SCORE), splat(0.0)
                for j in range(out_vectors):
                    sums[j] = splat(0.0)
                for split in range(splits):
                    top = maximum(splat(first[(split + 1) * record - 4]), top)
                for split in range(splits):
                    partial = first + split * record
                    weight = softmax.exp(partial[record - 4] - top)
                    total += weight * partial[record - 3]
                    for column, count in chunks(value_head, lanes):
                        sums[column // lanes] += weight * floats.load(partial + column, count)
                softmax.store_output(out + offset_at([b, head, query], out_strides), sums, first_lane(total), 1.0)

    return [attention_decode, merge_splits]
