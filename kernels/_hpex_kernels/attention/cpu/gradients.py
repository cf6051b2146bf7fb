"""The backward pass of a block of rows over its keys.

With weights P, dropout's factors F, and `mean`, the sum over a row of `grad * out`:

    dV += (P F)^T grad        dS = P (F (grad V^T) - mean)        dQ += dS K        dK += dS^T Q

Each strip computes its dS and adds to its dQ. It leaves P F and dS behind, for the products that sum across all the
rows of the block. dQ and dK still lack the scale. With a cap, their dS is first multiplied by its slope.
"""

from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u16

from _hpex_kernels.attention.cpu.dropout import RandomBits, factors
from _hpex_kernels.attention.cpu.rows import FIELDS, find_keys
from _hpex_kernels.attention.cpu.scores import RowProducts, Scores
from _hpex_kernels.attention.cpu_schedule import Blocks
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.products import Panels, Words
from _hpex_kernels.lib.cpu.vector import maximum, splat, vec
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.script import script, smaller

TOP, INVERSE, MEAN = 0, 1, 2
NOTES = 3
"""The floats noted of each row: forward's two statistics, and its mean."""

Dice = meta.types([i64, i32, f32])
"""Dropout's seed, threshold and boost."""


class Gradients:
    def __init__(self, problem: Problem, blocks: Blocks, target: Target):
        self.problem, self.blocks = problem, blocks
        self.words = words = Words(problem.dtype, target)
        self.scores = Scores(problem, blocks, words, keeps_slopes=problem.capped)
        self.keys, self.values = self.scores.products, RowProducts(words, blocks, problem.value_head)
        self.key_panels = Panels(words, problem.head, blocks.tile_vectors, blocks.block_keys)
        self.query_panels, self.grad_panels = (
            Panels(words.staged(), width, blocks.tile_vectors, blocks.block_rows)
            for width in (problem.head, problem.value_head)
        )
        # One more cache line a row spreads a column, which is read downwards, over all of L1's sets.
        self.left_pitch = (blocks.block_keys + 16) // target.lanes
        self.Sizes = meta.types([~vec] if problem.is_scaled else [])
        """Where a scaled problem keeps the largest magnitudes of dS, lane by lane."""
        self.differentiate_block = self._block_step()

    def _softmax_step(self):
        problem, words, pitch, left_pitch = self.problem, self.words, self.scores.pitch, self.left_pitch
        lanes, items, tile_keys = words.lanes, words.items, self.scores.tile_keys
        exp, random = exponential(EXACT_DEGREE[problem.dtype]), RandomBits(self.blocks.block_keys, lanes)
        rows, block_keys, has_bias = self.blocks.tile_rows, self.blocks.block_keys, problem.mask not in (None, "bool")
        keeps_plain_scores = problem.keeps == "scores" and not problem.capped

        @script
        def weight_of(score: vec, top: f32, inverse: f32) -> vec:
            if has_bias:  # beside a huge bias, one rounding that differs from forward's would overflow
                return exp(0.0 - maximum(splat(0.0), top - score)) * inverse
            return exp(score - top) * inverse

        @script
        def through_softmax(
            all_weights: ~vec,
            all_dscores: ~vec,
            dscores: words.computed.pointer,
            scores: ~vec,
            dweights: ~vec,
            notes: ~f32,
            strip: ~i64,
            start: i32,
            tiles: ~i32,
            seed: i64,
            threshold: i32,
            boost: f32,
            sizes: self.Sizes,
        ):
            """Gives P F and dS as words across rows, and dS as words along them. Takes `items` rows at a time."""
            first, end, bits = tiles[0] * tile_keys, tiles[1] * tile_keys, register_tensor(u16, [items, random.size])
            weight, dscore = register_tensor(vec, [items]), register_tensor(vec, [items])
            own = register_tensor(f32, [items, NOTES])
            for word in range(rows // items):
                for n, note in in_registers(items, NOTES):
                    own[n, note] = notes[(word * items + n) * NOTES + note]
                if problem.dropout:
                    for n in range(items):
                        random.draw(~bits[n, 0], strip + (word * items + n) * FIELDS, seed, start, first, end)
                for step in range((end - first) // lanes):
                    j = first // lanes + step
                    for n in in_registers(items):
                        i = word * items + n
                        weight[n] = weight_of(scores[i * pitch + j], own[n, TOP], own[n, INVERSE])
                        if problem.dropout:
                            factor = factors(~bits[n, j * lanes], threshold, boost)
                            dscore[n] = weight[n] * (dweights[i * pitch + j] * factor - own[n, MEAN])
                            weight[n] *= factor
                        else:
                            dscore[n] = weight[n] * (dweights[i * pitch + j] - own[n, MEAN])
                        if problem.capped:  # a mask is added after the cap, so its gradient has no slope
                            if problem.keeps == "scores":
                                scores[i * pitch + j] = dscore[n]
                            dscore[n] *= scores[(rows + i) * pitch + j]
                        words.computed.store(dscores + i * block_keys + j * lanes, dscore[n], lanes)
                        if problem.is_scaled:
                            sizes[0][0] = larger_size(sizes[0][0], dscore[n])
                        if keeps_plain_scores:
                            scores[i * pitch + j] = dscore[n]
                    all_weights[word * left_pitch + j] = words.across(weight)
                    all_dscores[word * left_pitch + j] = words.across(dscore)

        return through_softmax

    def _query_step(self):
        rows, panels, tile_keys = self.blocks.tile_rows, self.key_panels, self.scores.tile_keys
        multiply = panels.multiplier(rows, self.blocks.block_keys // self.words.items)

        @script
        def add_to_queries(dq: ~vec, dscores: ~f32, staged: ~vec, tiles: ~i32):
            for panel in range(panels.count):
                tile = register_tensor(vec, [rows, panels.vectors])
                multiply(tile, dscores, staged, panel, tiles[0] * tile_keys, tiles[1] * tile_keys)
                for i, j in in_registers(rows, panels.vectors):
                    dq[i * panels.row_vectors + panel * panels.vectors + j] += tile[i, j]

        return add_to_queries

    def _key_step(self, panels: Panels):
        rows, multiply = (
            self.blocks.tile_rows,
            panels.multiplier(self.blocks.tile_rows, 1, self.left_pitch * self.words.lanes),
        )

        @script
        def add_to_keys(sums: ~vec, left: ~vec, staged: ~vec, watchers: ~i32, groups: i32):
            """A tile is a group of keys, and sums over the rows from `watchers[2 * group]` to the next entry."""
            for panel in range(panels.count):
                for group in range(groups):
                    if watchers[2 * group] < watchers[2 * group + 1]:
                        tile, columns = register_tensor(vec, [rows, panels.vectors]), cast(left, ~f32) + group * rows
                        multiply(tile, columns, staged, panel, watchers[2 * group], watchers[2 * group + 1])
                        for i, j in in_registers(rows, panels.vectors):
                            sums[(group * rows + i) * panels.row_vectors + panel * panels.vectors + j] += tile[i, j]

        return add_to_keys

    def _bookkeeping(self):
        rows, vectors, tile_keys = self.blocks.tile_rows, self.blocks.tile_vectors, self.scores.tile_keys
        strip_words, left_pitch, pitch = rows // self.words.items, self.left_pitch, self.scores.pitch

        @script
        def clear_skipped(left: ~vec, tiles: ~i32):
            """A product across rows may pass through tiles that this strip skipped."""
            if tiles[0] > 0 or tiles[1] * vectors < pitch:
                for word in range(strip_words):
                    for j in range(pitch):
                        if j < tiles[0] * vectors or j >= tiles[1] * vectors:
                            left[word * left_pitch + j] = splat(0.0)

        @script
        def meets(tiles: ~i32, key: i32) -> bool:
            return tiles[0] < tiles[1] and tiles[0] * tile_keys < key + rows and key < tiles[1] * tile_keys

        @script
        def find_watchers(watchers: ~i32, tiles: ~i32, strips: i32, groups: i32):
            """For each group of keys, the rows from the first strip that visited it to the last."""
            for group in range(groups):
                first, end = 0, strips
                while first < end and not meets(tiles + 2 * first, group * rows):
                    first += 1
                while first < end and not meets(tiles + 2 * (end - 1), group * rows):
                    end -= 1
                watchers[2 * group], watchers[2 * group + 1] = first * rows, end * rows

        return clear_skipped, find_watchers

    def _block_step(self):
        words, scorer, keys, values, key_panels = self.words, self.scores, self.keys, self.values, self.key_panels
        rows, block_rows, block_keys = self.blocks.tile_rows, self.blocks.block_rows, self.blocks.block_keys
        through_softmax, add_to_queries = self._softmax_step(), self._query_step()
        add_to_keys, add_to_values = self._key_step(self.query_panels), self._key_step(self.grad_panels)
        clear_skipped, find_watchers = self._bookkeeping()
        pointer, keeps_scores = words.elements.pointer, self.problem.keeps == "scores"
        left_shape, strip_shape = [block_rows // words.items, self.left_pitch], [rows, scorer.pitch]
        scores_shape = [2 * rows, scorer.pitch] if self.problem.capped else strip_shape

        @script
        def differentiate_block(
            dq: ~vec,
            dk: ~vec,
            dv: ~vec,
            dense_dscores: ~f32,
            q: ~vec,
            grad: ~vec,
            k: pointer,
            k_step: i64,
            v: pointer,
            v_step: i64,
            mask: scorer.mask.pointer,
            notes: ~f32,
            records: ~i64,
            strips: i32,
            scale: f32,
            cap: scorer.Cap,
            dice: Dice,
            sizes: self.Sizes,
        ):
            """`q` and `grad` are the block's staged rows. `dk` and `dv` hold the sums of all the keys."""
            q_panels = register_tensor(vec, [self.query_panels.size])
            grad_panels = register_tensor(vec, [self.grad_panels.size])
            self.query_panels.stage_again(q_panels, q, strips * rows)
            self.grad_panels.stage_again(grad_panels, grad, strips * rows)
            staged_k = register_tensor(vec, [keys.staged_vectors])
            staged_v = register_tensor(vec, [values.staged_vectors])
            k_panels = register_tensor(vec, [key_panels.size])
            all_weights, all_dscores = register_tensor(vec, left_shape), register_tensor(vec, left_shape)
            scores, dweights = register_tensor(vec, scores_shape), register_tensor(vec, strip_shape)
            dscores, tops = register_tensor(words.computed.item, [rows, block_keys]), register_tensor(vec, [rows])
            reach, all_tiles = register_tensor(i32, [2]), register_tensor(i32, [block_rows // rows, 2])
            watchers = register_tensor(i32, [block_keys // rows, 2])

            find_keys(reach, records, strips, rows)
            for block in range(ceil_div(reach[1], block_keys) - reach[0] // block_keys):
                start, is_staged = (reach[0] // block_keys + block) * block_keys, False
                count = smaller(reach[1] - start, i32(block_keys))
                for s in range(strips):
                    row, strip, tiles = s * rows, records + s * rows * FIELDS, ~all_tiles[s, 0]
                    left = [~all_weights[row // words.items, 0], ~all_dscores[row // words.items, 0]]
                    scorer.find_tiles(tiles, mask, strip, start)
                    clear_skipped(left[0], tiles)
                    clear_skipped(left[1], tiles)
                    if tiles[0] < tiles[1]:
                        if not is_staged:
                            keys.stage_block(staged_k, k + start * k_step, k_step, count)
                            key_panels.stage(k_panels, k + start * k_step, k_step, count, scorer.tile_keys)
                            values.stage_block(staged_v, v + start * v_step, v_step, count)
                            is_staged = True
                        place = [strip, start, tiles]
                        scorer.compute(scores, tops, q + row * keys.row_vectors, staged_k, mask, *place, scale, *cap)
                        for n in range(tiles[1] - tiles[0]):
                            values.multiply(dweights, grad + row * values.row_vectors, staged_v, tiles[0] + n, 1.0)
                        through_softmax(*left, dscores, scores, dweights, notes + row * NOTES, *place, *dice, *sizes)
                        if keeps_scores:
                            scorer.export(dense_dscores, scores, *place)
                        add_to_queries(dq + row * key_panels.row_vectors, cast(dscores, ~f32), k_panels, tiles)
                if is_staged:
                    groups, first_key = ceil_div(count, rows), cast(start, i64)
                    find_watchers(watchers, all_tiles, strips, groups)
                    add_to_keys(dk + first_key * self.query_panels.row_vectors, all_dscores, q_panels, watchers, groups)
                    add_to_values(
                        dv + first_key * self.grad_panels.row_vectors, all_weights, grad_panels, watchers, groups
                    )

        return differentiate_block
