"""Flash attention on the CPU.

A task is a block of the rows that share a head of keys. It stages each block of keys and values once, in L2, as panels
of words. Then every strip multiplies, weighs and multiplies again, with its scores in L1 and its sums in registers.
"""

from hidet.lang import cast, f32, i32, i64, meta, register_tensor, spatial, u16

from _hpex_kernels.attention.cpu.dropout import RandomBits, factors
from _hpex_kernels.attention.cpu.fp8 import words_of
from _hpex_kernels.attention.cpu.pages import Paging, list_rows
from _hpex_kernels.attention.cpu.rows import FIELDS, HEAD, INDEX, QUERY, find_keys, position, row_describer
from _hpex_kernels.attention.cpu.scores import Scores
from _hpex_kernels.attention.cpu.softmax import NO_SCORE, OnlineSoftmax
from _hpex_kernels.attention.cpu_schedule import Blocks
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import EXTENT, FIRST_KEY, FIRST_QUERY, KEYS, QUERIES, Sequences
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, parallel, thread_count
from _hpex_kernels.lib.cpu.products import Panels
from _hpex_kernels.lib.cpu.vector import first_lane, splat, vec
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller

_MIN_STRIPS = 8  # in a block; with fewer, staging the keys costs more than an idle thread

Dice = meta.types([i64, i32])
"""Dropout's seed and threshold."""


class _Steps:
    """`attend_block` takes a task's rows through all their keys. A row's state is its `sums`, `top` and `total`."""

    def __init__(self, problem: Problem, blocks: Blocks, target: Target):
        self.problem, self.blocks, self.words = problem, blocks, words_of(problem, target)
        self.scores = Scores(problem, blocks, self.words)
        self.softmax = OnlineSoftmax(problem, target.lanes, self.words.computed)
        self.values = Panels(self.words, problem.value_head, blocks.tile_vectors, blocks.block_keys)
        self.attend_block = self._block_step()

    def _dropper(self):
        lanes, weights = self.words.lanes, self.words.computed
        random = RandomBits(self.blocks.block_keys, lanes)

        @script
        def drop(row_weights: weights.pointer, row: ~i64, start: i32, first: i32, end: i32, seed: i64, threshold: i32):
            """The boost waits for the output, so that a kept weight is not rounded twice."""
            bits = register_tensor(u16, [random.size])
            random.draw(bits, row, seed, start, first, end)
            for j in range((end - first) // lanes):
                key = first + j * lanes
                kept = weights.load(row_weights + key, lanes) * factors(~bits[key], threshold, 1.0)
                weights.store(row_weights + key, kept, lanes)

        return drop

    def _strip_step(self):
        problem, words, softmax, values = self.problem, self.words, self.softmax, self.values
        rows, block_keys, tile_keys = self.blocks.tile_rows, self.blocks.block_keys, self.scores.tile_keys
        lanes, pitch, drop = words.lanes, self.scores.pitch, self._dropper()
        multiply_values = values.multiplier(rows, block_keys // words.items)

        @script
        def take_in(
            sums: ~vec,
            top: ~vec,
            total: ~vec,
            scores: ~vec,
            tops: ~vec,
            staged_values: ~vec,
            strip: ~i64,
            start: i32,
            tiles: ~i32,
            dice: Dice,
        ):
            weights, decays = register_tensor(words.computed.item, [rows, block_keys]), register_tensor(vec, [rows])
            first, end = tiles[0] * tile_keys, tiles[1] * tile_keys
            for i in in_registers(rows):
                decays[i] = softmax.raise_top(top + i, tops[i])
            for i in range(rows):
                row_scores = scores + i * pitch + first // lanes
                added = softmax.weigh(~weights[i, first], row_scores, (end - first) // lanes, top[i])
                total[i] = total[i] * decays[i] + added
                if problem.dropout:
                    drop(~weights[i, 0], strip + i * FIELDS, start, first, end, *dice)
            # Each block is summed from zero and then added, which keeps float32's error from growing with the keys.
            for panel in range(values.count):
                tile = register_tensor(vec, [rows, values.vectors])
                multiply_values(tile, cast(weights, ~f32), staged_values, panel, first, end)
                for i, j in in_registers(rows, values.vectors):
                    at = i * values.row_vectors + panel * values.vectors + j
                    sums[at] = sums[at] * decays[i] + tile[i, j]

        return take_in

    def _stager(self):
        """A function that stages `count` keys and their values. Those in pages are first brought together."""
        keys, values, elements = self.scores.products, self.values, self.words.elements
        block_keys, unit, pointer = self.blocks.block_keys, self.scores.tile_keys, elements.pointer
        head, value_head, is_paged = self.problem.head, self.problem.value_head, self.problem.packed == "pages"
        Source = meta.types([pointer, i64, i64, i64] * 2 + (Paging.arg_types if is_paged else []))

        @script
        def collect(rows: pointer, pool: pointer, width: i32, start: i32, count: i32, strides: Strides, paging: Paging):
            offsets = register_tensor(i64, [block_keys])
            list_rows(offsets, count, start, start + count, *strides, *paging)
            for row in range(count):
                for channel in range(width):
                    rows[row * width + channel] = pool[offsets[row] + channel]

        @script
        def stage(staged_k: ~vec, staged_v: ~vec, start: i32, count: i32, source: Source):
            if is_paged:
                rows = register_tensor(elements.item, [block_keys * max(head, value_head)])
                collect(rows, source[0], head, start, count, *source[1:4], *source[8:])
                keys.stage_block(staged_k, rows, head, count)
                collect(rows, source[4], value_head, start, count, *source[5:])
                values.stage(staged_v, rows, value_head, count, unit)
            else:
                keys.stage_block(staged_k, source[0] + start * source[3], source[3], count)
                values.stage(staged_v, source[4] + start * source[7], source[7], count, unit)

        return stage, Source

    def _block_step(self):
        scorer, values, take_in, (stage, Source) = self.scores, self.values, self._strip_step(), self._stager()
        rows, block_keys, keys = self.blocks.tile_rows, self.blocks.block_keys, self.scores.products
        keeps_scores = self.problem.keeps == "scores"

        @script
        def attend_block(
            sums: ~vec,
            top: ~vec,
            total: ~vec,
            q: ~vec,
            source: Source,
            mask: scorer.mask.pointer,
            kept: ~f32,
            records: ~i64,
            strips: i32,
            scale: f32,
            cap: scorer.Cap,
            dice: Dice,
        ):
            """`source` is k and its strides, v and its strides, and any `Paging`."""
            staged_k, staged_v = register_tensor(vec, [keys.staged_vectors]), register_tensor(vec, [values.size])
            scores, tops = register_tensor(vec, [rows, scorer.pitch]), register_tensor(vec, [rows])
            reach, tiles = register_tensor(i32, [2]), register_tensor(i32, [2])
            find_keys(reach, records, strips, rows)
            for block in range(ceil_div(reach[1], block_keys) - reach[0] // block_keys):
                start, is_staged = (reach[0] // block_keys + block) * block_keys, False
                count = smaller(reach[1] - start, i32(block_keys))
                for s in range(strips):
                    row, strip = s * rows, records + s * rows * FIELDS
                    scorer.find_tiles(tiles, mask, strip, start)
                    if tiles[0] < tiles[1]:
                        if not is_staged:
                            stage(staged_k, staged_v, start, count, *source)
                            is_staged = True
                        place = [strip, start, tiles]
                        scorer.compute(scores, tops, q + row * keys.row_vectors, staged_k, mask, *place, scale, *cap)
                        if keeps_scores:
                            scorer.export(kept, scores, *place)
                        state = [sums + row * values.row_vectors, top + row, total + row]
                        take_in(*state, scores, tops, staged_v, *place, *dice)

        return attend_block


def build(problem: Problem, blocks: Blocks, target: Target):
    rows, block_rows, steps = blocks.tile_rows, blocks.block_rows, _Steps(problem, blocks, target)
    softmax, products, out_vectors = steps.softmax, steps.scores.products, steps.values.row_vectors
    pointer, describe_rows, scaled = steps.words.elements.pointer, row_describer(problem, rows), Parameters(problem)
    sequences = Sequences(problem)

    @script
    def attention(
        q: pointer,
        k: pointer,
        v: pointer,
        mask: steps.scores.mask.pointer,
        out: softmax.out_pointer,
        spans: ~i32,
        seed: ~i64,
        kept: ~f32,
        packing: sequences.Pointers,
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
        span_strides: Strides,
        scale: f32,
        threshold: i64,
        boost: f32,
        layout: sequences.Numbers,
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        scales = scales_of(scale_pointers, scale_numbers)
        sources, head_rows = cast(batch * kv_heads, i32), cast(group * queries, i32)
        all_strips = ceil_div(head_rows, rows)
        wanted = smaller(ceil_div(blocks.tasks * thread_count, sources), ceil_div(all_strips, _MIN_STRIPS))
        parts = larger(wanted, ceil_div(head_rows, block_rows))
        task_rows = ceil_div(all_strips, parts) * rows
        for task in parallel(sources * parts, uneven=True):
            for source, part in spatial(sources, parts).on(task):
                b, extent = source // cast(kv_heads, i32), register_tensor(i32, EXTENT)
                sequences.locate(extent, b, queries, keys, *packing, *layout)
                own_q, own_out = q + extent[FIRST_QUERY] * q_strides[2], out + extent[FIRST_QUERY] * out_strides[2]
                first_row = (parts - 1 - part) * task_rows  # the longest causal blocks start first
                count = larger(smaller(cast(group, i32) * extent[QUERIES] - first_row, task_rows), 0)
                records, strips = register_tensor(i64, [block_rows * FIELDS]), ceil_div(count, rows)
                sizes, window = [kv_heads, group, extent[QUERIES], extent[KEYS]], sequences.window(layout)
                describe_rows(records, source, first_row, count, *sizes, spans, *span_strides, *mask_strides, *window)

                staged_q = register_tensor(vec, [block_rows, products.row_vectors])
                sums = register_tensor(vec, [block_rows, out_vectors])
                top, total = register_tensor(vec, [block_rows]), register_tensor(vec, [block_rows])
                for r in range(strips * rows):
                    products.stage_row(~staged_q[r, 0], own_q + offset_at(position(records, r), q_strides))
                    top[r], total[r] = splat(NO_SCORE), splat(0.0)
                    if problem.sinks:
                        softmax.start_with(~top[r], ~total[r], sinks[0][records[r * FIELDS + HEAD]])
                    for j in range(out_vectors):
                        sums[r, j] = splat(0.0)

                head = sequences.start_of_keys(b, source % kv_heads, extent[FIRST_KEY])
                own_k, own_v = k + offset_at(head, k_strides), v + offset_at(head, v_strides)
                paging = sequences.paging(b, packing, layout)
                dice = [seed[0] if problem.dropout else 0, threshold]
                own = [mask, kept, records, strips]
                state, factor = [sums, top, total, staged_q], scales.of_logits(scale)
                steps.attend_block(*state, own_k, *k_strides, own_v, *v_strides, *paging, *own, factor, *cap, *dice)

                for r in range(count):
                    row_total = softmax.sum(~total[r])
                    target_row = own_out + offset_at(position(records, r), out_strides)
                    softmax.store_output(target_row, ~sums[r, 0], row_total, boost, *scales.ending)
                    if problem.keeps == "statistics":
                        record = ~records[r * FIELDS]
                        statistics = kept + 2 * record[INDEX]
                        if sequences.are_packed:
                            statistics = kept + 2 * (record[HEAD] * layout[0] + extent[FIRST_QUERY] + record[QUERY])
                        statistics[0], statistics[1] = first_lane(top[r]), 0.0 if row_total == 0.0 else 1.0 / row_total

    return [attention]
