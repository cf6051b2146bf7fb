"""Flash attention on the CPU.

The query heads that share a head of keys are folded into its rows: row = query * group + head in the group.
A task is a block of those rows. It stages each block of keys and values once, in L2, as panels of words. Then every
strip of a few rows multiplies, weighs and multiplies again, with its scores in L1 and its sums in registers.
"""

import math

from hidet.lang import cast, f32, i32, i64, register_tensor, spatial

from _hpex_kernels.attention.cpu.masks import Mask
from _hpex_kernels.attention.cpu.softmax import NO_SCORE, OnlineSoftmax
from _hpex_kernels.attention.cpu_schedule import Forward
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, parallel, thread_count
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.vector import keep_first, maximum, splat, vec
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller

_TASKS_PER_THREAD = 4  # blocks shrink until there are this many, so that threads finish together
_MIN_STRIPS = 8  # in a block; with fewer, staging the keys costs more than an idle thread


class _Strip:
    """The steps of one strip of rows over one staged block of keys."""

    def __init__(self, problem: Problem, schedule: Forward, target: Target):
        lanes, rows, key_vectors, block_keys = target.lanes, *schedule[:2], schedule.block_keys
        self.words, self.mask = words, mask = Words(problem.dtype, target), Mask(problem, lanes)
        self.softmax = softmax = OnlineSoftmax(problem, lanes, words.computed)
        self.tile_keys = tile_keys = key_vectors * lanes
        self.head_vectors = words.vectors(problem.head)
        head_words, key_words = self.head_vectors * lanes, block_keys // words.items

        value_panels = ceil_div(problem.value_head, tile_keys)
        self.value_vectors = value_vectors = ceil_div(problem.value_head, value_panels * lanes)
        self.out_vectors = out_vectors = value_panels * value_vectors
        multiply_keys = words.multiplier(rows, key_vectors, head_words)
        multiply_values = words.multiplier(rows, value_vectors, key_words)

        @script
        def score_tile(
            scores: ~vec,
            tops: ~vec,
            q: ~f32,
            keys: ~vec,
            mask_at: mask.pointer,
            mask_rows: ~i64,
            seen: ~i32,
            key: i32,
            scale: f32,
        ):
            """Row i may see the keys below `seen[i]`, and the first row sees the fewest."""
            tile = register_tensor(vec, [rows, key_vectors])
            multiply_keys(tile, q, keys, ceil_div(problem.head, words.items))
            for i, j in in_registers(rows, key_vectors):
                scores[i * (block_keys // lanes) + j] = tile[i, j] * scale
            is_whole = key + tile_keys <= seen[0]
            for i in range(rows):
                for j in in_registers(key_vectors):
                    score, first = scores + i * (block_keys // lanes) + j, key + j * lanes
                    count = lanes if is_whole else seen[i] - first
                    if mask.given:
                        score[0] = mask.apply(score[0], mask_at + mask_rows[i] + first, count)
                    if not is_whole:
                        score[0] = keep_first(score[0], count, -math.inf)
                    tops[i] = maximum(score[0], tops[i])

        @script
        def add_values(sums: ~vec, decays: ~vec, weights: ~f32, values: ~vec, depth: i32):
            # Each block is summed from zero and then added, which keeps float32's error from growing with the keys.
            for panel in range(value_panels):
                tile = register_tensor(vec, [rows, value_vectors])
                multiply_values(tile, weights, values + panel * (key_words * value_vectors), depth)
                for i, j in in_registers(rows, value_vectors):
                    at = i * out_vectors + panel * value_vectors + j
                    sums[at] = sums[at] * decays[i] + tile[i, j]

        @script
        def attend(
            sums: ~vec,
            top: ~vec,
            total: ~vec,
            q: ~f32,
            keys: ~vec,
            values: ~vec,
            mask_at: mask.pointer,
            mask_rows: ~i64,
            seen: ~i32,
            block_start: i32,
            first: i32,
            end: i32,
            scale: f32,
        ):
            """Takes in the tiles of keys from `first` to `end`."""
            scores = register_tensor(vec, [rows, block_keys // lanes])
            weights = register_tensor(words.computed.item, [rows, block_keys])
            tops, decays = register_tensor(vec, [rows]), register_tensor(vec, [rows])
            for i in in_registers(rows):
                tops[i] = splat(-math.inf)
            for t in range(end - first):
                panel, key = keys + (first + t) * (head_words * key_vectors), block_start + (first + t) * tile_keys
                score_tile(~scores[0, t * key_vectors], tops, q, panel, mask_at, mask_rows, seen, key, scale)
            for i in in_registers(rows):
                decays[i] = softmax.raise_top(top + i, tops[i])
            for i in range(rows):
                added = softmax.weigh(~weights[i, 0], ~scores[i, 0], (end - first) * key_vectors, top[i])
                total[i] = total[i] * decays[i] + added
            tile_words = tile_keys // words.items
            add_values(
                sums,
                decays,
                cast(weights, ~f32),
                values + first * tile_words * value_vectors,
                (end - first) * tile_words,
            )

        @script
        def hides_tile(mask_at: mask.pointer, mask_rows: ~i64, tile: i32, count: i32) -> bool:
            return mask.hides(
                mask_at + tile * tile_keys, mask_rows, rows, smaller(count - tile * tile_keys, i32(tile_keys))
            )

        @script
        def narrow(tiles: ~i32, mask_at: mask.pointer, mask_rows: ~i64, count: i32):
            """Drops from each end of the range `tiles` those that the mask hides, as padding and windows do."""
            while tiles[0] < tiles[1] and hides_tile(mask_at, mask_rows, tiles[0], count):
                tiles[0] += 1
            while tiles[0] < tiles[1] and hides_tile(mask_at, mask_rows, tiles[1] - 1, count):
                tiles[1] -= 1

        self.attend, self.narrow = attend, narrow


def build(problem: Problem, schedule: Forward, target: Target):
    rows, block_rows, block_keys = schedule.tile_rows, schedule.block_rows, schedule.block_keys
    strip = _Strip(problem, schedule, target)
    words, masks, softmax, tile_keys = strip.words, strip.mask, strip.softmax, strip.tile_keys
    head_vectors, out_vectors, pointer = strip.head_vectors, strip.out_vectors, words.elements.pointer
    stage_query = words.row_stager(problem.head)
    stage_keys = words.transposed_stager(problem.head, schedule.tile_vectors)
    stage_values = words.panel_stager(problem.value_head, strip.value_vectors, block_keys)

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
        seen: ~i32,
        strips: i32,
        scale: f32,
    ):
        keys = register_tensor(vec, [block_keys * head_vectors])
        values = register_tensor(vec, [block_keys // words.items * out_vectors])
        tiles, key_count = register_tensor(i32, [2]), seen[strips * rows - 1]
        for block in range(ceil_div(key_count, block_keys)):
            start, is_staged = block * block_keys, False
            count = smaller(key_count - start, i32(block_keys))
            for s in range(strips):
                row = s * rows
                tiles[0], tiles[1] = 0, ceil_div(smaller(seen[row + rows - 1] - start, count), tile_keys)
                if masks.given:
                    strip.narrow(tiles, mask + start, mask_rows + row, count)
                if tiles[0] < tiles[1]:
                    if not is_staged:
                        stage_keys(keys, k + start * k_step, k_step, count)
                        stage_values(values, v + start * v_step, v_step, count, ceil_div(count, tile_keys) * tile_keys)
                        is_staged = True
                    state = [sums + row * out_vectors, top + row, total + row]
                    operands = [cast(q + row * head_vectors, ~f32), keys, values, mask, mask_rows + row, seen + row]
                    strip.attend(*state, *operands, start, tiles[0], tiles[1], scale)

    @script
    def attention(
        q: pointer,
        k: pointer,
        v: pointer,
        mask: masks.pointer,
        out: pointer,
        spans: ~i32,
        seed: ~i64,
        kept: ~f32,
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
    ):
        heads, head_rows = cast(batch * kv_heads, i32), cast(group * queries, i32)
        all_strips = ceil_div(head_rows, rows)
        wanted_blocks = smaller(ceil_div(_TASKS_PER_THREAD * thread_count, heads), ceil_div(all_strips, _MIN_STRIPS))
        blocks = larger(wanted_blocks, ceil_div(head_rows, block_rows))
        task_rows = ceil_div(all_strips, blocks) * rows
        for task in parallel(heads * blocks, uneven=True):
            for b, kv_head, block in spatial(cast(batch, i32), cast(kv_heads, i32), blocks).on(task):
                first_row = (blocks - 1 - block) * task_rows  # the longest causal blocks start first
                count = smaller(head_rows - first_row, task_rows)
                if count > 0:
                    staged, sums = (
                        register_tensor(vec, [block_rows, head_vectors]),
                        register_tensor(vec, [block_rows, out_vectors]),
                    )
                    top, total = register_tensor(vec, [block_rows]), register_tensor(vec, [block_rows])
                    mask_rows, out_rows = register_tensor(i64, [block_rows]), register_tensor(i64, [block_rows])
                    seen, strips = register_tensor(i32, [block_rows]), ceil_div(count, rows)
                    for r in range(strips * rows):
                        row = first_row + smaller(r, count - 1)  # the last row fills up the last strip
                        index = [b, kv_head * group + row % cast(group, i32), row // cast(group, i32)]
                        stage_query(~staged[r, 0], q + offset_at(index, q_strides))
                        mask_rows[r], out_rows[r] = offset_at(index, mask_strides), offset_at(index, out_strides)
                        seen[r] = smaller(index[2] + 1, cast(keys, i32)) if problem.causal else cast(keys, i32)
                        top[r], total[r] = splat(NO_SCORE), splat(0.0)
                        for j in range(out_vectors):
                            sums[r, j] = splat(0.0)
                    head = [k + offset_at([b, kv_head, 0], k_strides), v + offset_at([b, kv_head, 0], v_strides), mask]
                    attend_block(
                        sums, top, total, staged, *head, k_strides[2], v_strides[2], mask_rows, seen, strips, scale
                    )
                    for r in range(count):
                        softmax.store_output(out + out_rows[r], ~sums[r, 0], softmax.sum(~total[r]))

    return [attention]
