"""Attention for a few query rows, where the time goes on reading the keys and values.

Both are read once for all the rows that share them.
A task is one split of the keys that one head has in sight; a second stage merges the splits.
"""

import math

from hidet.lang import cast, f32, grid, i32, i64, meta, register_tensor, spatial

from _hpex_kernels.attention.cpu.decode_products import key_multiplier, tile_rows, value_adder
from _hpex_kernels.attention.cpu.fp8 import words_of
from _hpex_kernels.attention.cpu.masks import Mask
from _hpex_kernels.attention.cpu.pages import KeyRows, Paging, list_rows
from _hpex_kernels.attention.cpu.scores import tangent
from _hpex_kernels.attention.cpu.softmax import NO_SCORE, OnlineSoftmax
from _hpex_kernels.attention.cpu_schedule import Decode
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import EXTENT, FIRST_KEY, FIRST_QUERY, KEYS, QUERIES, Sequences, span_of
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel
from _hpex_kernels.lib.cpu.vector import first_lane, keep_between, keep_first, maximum, splat, vec
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller


class _Steps:
    """`attend` takes a task's rows through a range of keys. A row's state is its `sums`, `top` and `total`.

    What the rows `see` is the mask, each one's offset in it, and for a packed problem each one's first key and end.
    """

    def __init__(self, problem: Problem, schedule: Decode, target: Target):
        self.problem, self.schedule, self.words = problem, schedule, words_of(problem, target)
        self.masks, self.key_rows = Mask(problem, target.lanes), KeyRows(problem)
        self.softmax = OnlineSoftmax(problem, target.lanes, Elements("float32", target.lanes))
        self.padded_rows = ceil_div(problem.rows, tile_rows(problem, schedule)) * tile_rows(problem, schedule)
        self.State, self.Sight = meta.types([~vec] * 4), meta.types([self.masks.pointer, ~i64, ~i32])
        self.attend = self._range_step()

    def _block_step(self):
        problem, masks, softmax, after = self.problem, self.masks, self.softmax, self.key_rows.after
        lanes, rows, padded_rows, block_keys = (
            self.words.lanes,
            problem.rows,
            self.padded_rows,
            self.schedule.block_keys,
        )
        multiply_keys = key_multiplier(problem, self.schedule, self.words)
        add_values, tanh = value_adder(problem, self.schedule, self.words), tangent(problem)
        Rows, has_spans = meta.types([self.words.elements.pointer, self.key_rows.Steps]), bool(problem.packed)

        @script
        def attend_block(
            state: self.State,
            k: Rows,
            v: Rows,
            next_k: Rows,
            sight: self.Sight,
            start: i32,
            count: i32,
            scale: f32,
            cap: Parameters(problem).Cap,
        ):
            sums, top, total, q = state
            mask, mask_rows, spans = sight
            scores, products = register_tensor(vec, [padded_rows, block_keys // lanes]), register_tensor(vec, [rows])
            tops, decays = register_tensor(vec, [rows]), register_tensor(vec, [rows])
            for row in range(rows):
                tops[row] = splat(-math.inf)
            for j in range(ceil_div(count, lanes)):
                key = j * lanes
                multiply_keys(products, q, *after(*k, key), *after(*v, key), count - key)
                for row in range(rows):
                    score = products[row] * scale
                    if problem.capped:
                        score = tanh(products[row] * (scale / cap[0])) * cap[0]
                    if masks.given:
                        score = masks.apply(score, mask + mask_rows[row] + start + key, count - key)
                    if has_spans:
                        first, end = spans[2 * row] - start - key, spans[2 * row + 1] - start - key
                        score = keep_between(score, first, end, -math.inf)
                    scores[row, j] = keep_first(score, count - key, -math.inf)
                    tops[row] = maximum(scores[row, j], tops[row])
            for row in range(rows):
                decays[row] = softmax.raise_top(top + row, tops[row])
            for row in range(rows):
                added = softmax.weigh(cast(~scores[row, 0], ~f32), ~scores[row, 0], ceil_div(count, lanes), top[row])
                total[row] = total[row] * decays[row] + added
            for row, j in grid(padded_rows - rows, block_keys // lanes):
                scores[rows + row, j] = splat(0.0)
            add_values(sums, decays, cast(scores, ~f32), *v, count, *next_k)

        return attend_block

    def _range_step(self):
        masks, block_keys, attend_block = self.masks, self.schedule.block_keys, self._block_step()
        pointer, lanes, is_paged = self.words.elements.pointer, self.words.lanes, self.problem.packed == "pages"

        @script
        def attend(
            state: self.State,
            k: pointer,
            k_strides: Strides,
            v: pointer,
            v_strides: Strides,
            paging: Paging if is_paged else meta.types([]),
            sight: self.Sight,
            masked_rows: i32,
            reach: ~i32,
            split: i32,
            splits: i64,
            scale: f32,
            cap: Parameters(self.problem).Cap,
        ):
            """Takes one split's share of the keys in `reach`."""
            vectors = cast(ceil_div(reach[1] - reach[0], lanes), i64)
            key = reach[0] + cast(vectors * split // splits, i32) * lanes
            end = smaller(reach[0] + cast(vectors * (split + 1) // splits, i32) * lanes, reach[1])
            while key < end:
                count = smaller(end - key, i32(block_keys))
                if is_paged:
                    k_rows, v_rows = register_tensor(i64, [2 * block_keys]), register_tensor(i64, [block_keys])
                    list_rows(k_rows, 2 * block_keys, key, end, *k_strides, *paging)
                    list_rows(v_rows, block_keys, key, end, *v_strides, *paging)
                    attend_block(*state, k, k_rows, v, v_rows, k, ~k_rows[count], *sight, key, count, scale, *cap)
                elif not (masks.given and masks.hides(sight[0] + key, sight[1], 1, masked_rows, count)):
                    # After its last keys, a thread most likely goes on to the next head's first.
                    following = (key + count) * k_strides[2]
                    if key + count == reach[1]:
                        following = k_strides[1] + reach[0] * k_strides[2]
                    block = [k + key * k_strides[2], k_strides[2], v + key * v_strides[2], v_strides[2]]
                    attend_block(*state, *block, k + following, k_strides[2], *sight, key, count, scale, *cap)
                key += block_keys

        return attend


def build(problem: Problem, schedule: Decode, target: Target):
    steps, sequences, scaled = _Steps(problem, schedule, target), Sequences(problem), Parameters(problem)
    words, masks, softmax, floats = steps.words, steps.masks, steps.softmax, Elements("float32", target.lanes)
    lanes, rows, padded_rows, value_head = target.lanes, problem.rows, steps.padded_rows, problem.value_head
    head_vectors, out_vectors, record = words.vectors(problem.head), ceil_div(value_head, lanes), problem.partial_floats
    top_at, total_at = record - 4, record - 3  # a record's last four floats follow its output
    stage_query, pointer = words.row_stager(problem.head), words.elements.pointer

    @script
    def finish(out: softmax.out_pointer, statistics: ~f32, sums: ~vec, top: f32, total: f32, ending: scaled.Ending):
        softmax.store_output(out, sums, total, 1.0, *ending)
        if problem.keeps == "statistics":
            statistics[0], statistics[1] = top, 0.0 if total == 0.0 else 1.0 / total

    @script
    def attention_decode(
        q: pointer,
        k: pointer,
        v: pointer,
        mask: masks.pointer,
        out: softmax.out_pointer,
        kept: ~f32,
        partials: ~f32,
        packed: sequences.Pointers,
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
        layout: sequences.Numbers,
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        scales, all_tokens = scales_of(scale_pointers, scale_numbers), sequences.all_tokens(queries, layout)
        masked_rows = 1 if (mask_strides[1] | mask_strides[2]) == 0 else rows
        shape = [cast(batch, i32), cast(kv_heads, i32), ceil_div(cast(group * queries, i32), rows), cast(splits, i32)]
        for task in parallel(shape[0] * shape[1] * shape[2] * shape[3], uneven=sequences.are_packed):
            for b, kv_head, row_tile, split in spatial(*shape).on(task):
                extent = register_tensor(i32, EXTENT)
                sequences.locate(extent, b, queries, keys, *packed, *layout)
                first_row, tokens = row_tile * rows, extent[QUERIES]
                count = smaller(cast(group, i32) * tokens - first_row, i32(rows))
                if count > 0:
                    staged = register_tensor(vec, [padded_rows, head_vectors])
                    sums = register_tensor(vec, [rows, out_vectors])
                    top, total = register_tensor(vec, [rows]), register_tensor(vec, [rows])
                    heads, own = register_tensor(i64, [padded_rows]), register_tensor(i32, [padded_rows])
                    mask_rows, spans = register_tensor(i64, [padded_rows]), register_tensor(i32, [rows, 2])
                    for r in range(padded_rows):
                        row = first_row + smaller(r, count - 1)  # the last row fills up the last tile
                        heads[r], own[r] = kv_head * group + row // tokens, row % tokens
                        index = [b, heads[r], extent[FIRST_QUERY] + own[r]]
                        stage_query(~staged[r, 0], q + offset_at(index, q_strides))
                        mask_rows[r] = offset_at(index, mask_strides)
                    for r in range(rows):
                        top[r], total[r] = splat(NO_SCORE), splat(0.0)
                        if problem.sinks:
                            if split == 0:
                                softmax.start_with(~top[r], ~total[r], sinks[0][heads[r]])
                        for j in range(out_vectors):
                            sums[r, j] = splat(0.0)

                    reach = register_tensor(i32, [2])
                    reach[0], reach[1] = 0, extent[KEYS]
                    if masks.given:
                        masks.narrow(reach, mask, mask_rows, masked_rows)
                    if sequences.are_packed:
                        reach[0], reach[1] = extent[KEYS], 0
                        for r in range(rows):
                            spans[r, 0], spans[r, 1] = span_of(own[r], tokens, extent[KEYS], *sequences.window(layout))
                            reach[0], reach[1] = smaller(reach[0], spans[r, 0]), larger(reach[1], spans[r, 1])

                    start, paging = (
                        sequences.start_of_keys(b, kv_head, extent[FIRST_KEY]),
                        sequences.paging(b, packed, layout),
                    )
                    own_k, own_v = k + offset_at(start, k_strides), v + offset_at(start, v_strides)
                    state, sight = [sums, top, total, staged], [mask, mask_rows, spans, masked_rows]
                    share = [reach, split, splits, scales.of_logits(scale)]
                    steps.attend(*state, own_k, *k_strides, own_v, *v_strides, *paging, *sight, *share, *cap)

                    for r in range(count):
                        token, row_top, row_total = (
                            extent[FIRST_QUERY] + own[r],
                            first_lane(top[r]),
                            softmax.sum(~total[r]),
                        )
                        if splits == 1:
                            places = [
                                out + offset_at([b, heads[r], token], out_strides),
                                kept + 2 * (heads[r] * all_tokens + token),
                            ]
                            finish(*places, ~sums[r, 0], row_top, row_total, *scales.ending)
                        else:
                            row = (b * kv_heads * group + heads[r]) * queries + own[r]
                            partial = partials + (row * splits + split) * record
                            for column, columns in chunks(value_head, lanes):
                                floats.store(partial + column, sums[r, column // lanes], columns)
                            partial[top_at], partial[total_at] = row_top, row_total

    @script
    def merge_splits(
        out: softmax.out_pointer,
        kept: ~f32,
        partials: ~f32,
        packed: sequences.Queries,
        scale_pointers: scaled.Pointers,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        out_strides: Strides,
        splits: i64,
        layout: sequences.Tokens,
        scale_numbers: scaled.Numbers,
    ):
        ending, extent = scales_of(scale_pointers, scale_numbers).ending, register_tensor(i32, EXTENT)
        if splits > 1:  # so there are few heads, and one thread will do
            for b in range(batch):
                sequences.locate_queries(extent, b, queries, *packed, *layout)
                for head, query in grid(kv_heads * group, extent[QUERIES]):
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
                    token = extent[FIRST_QUERY] + query
                    row = out + offset_at([b, head, token], out_strides)
                    statistics = kept + 2 * (head * sequences.all_tokens(queries, layout) + token)
                    finish(row, statistics, sums, first_lane(top), first_lane(total), *ending)

    return [attention_decode, merge_splits]
