"""A strip's masked scores over a staged block of keys. Both passes compute them, to the same bits."""

import math

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.attention.cpu.masks import Mask
from _hpex_kernels.attention.cpu.rows import ALL_END, ALL_FIRST, ANY_END, ANY_FIRST, END, FIELDS, FIRST, MASK, SCORES
from _hpex_kernels.attention.cpu_schedule import Blocks
from _hpex_kernels.attention.maths import Parameters
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.softcap import hyperbolic_tangent
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.vector import keep_between, maximum, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller


def tangent(problem: Problem) -> Function:
    return hyperbolic_tangent(problem, vec, exponential(EXACT_DEGREE["float32"]), lambda a, b: a / b)


class RowProducts:
    """Dot products of a strip's staged rows with a block's keys, or with its values.

    `multiply(products, rows, staged, tile, scale)` fills one tile of `products`, which is `[rows, block's vectors]`.
    """

    def __init__(self, words: Words, blocks: Blocks, width: int):
        rows, vectors, pitch = blocks.tile_rows, blocks.tile_vectors, blocks.block_keys // words.lanes
        self.row_vectors = words.vectors(width)
        self.staged_vectors = blocks.block_keys * self.row_vectors
        self.stage_row, self.stage_block = words.row_stager(width), words.transposed_stager(width, vectors)
        row_words = self.row_vectors * words.lanes
        multiply_tile = words.multiplier(rows, vectors, row_words)

        @script
        def multiply(products: ~vec, left: ~vec, staged: ~vec, t: i32, scale: f32):
            tile = register_tensor(vec, [rows, vectors])
            multiply_tile(tile, cast(left, ~f32), staged + t * (row_words * vectors), ceil_div(width, words.items))
            for i, j in in_registers(rows, vectors):
                products[i * pitch + t * vectors + j] = tile[i, j] * scale

        self.multiply = multiply


class Scores:
    """`tiles` is a range of a block's tiles: the first, and the one after the last. The block starts at key `start`.

    If it `keeps_slopes`, the strip's scores are followed by as many derivatives of the cap.
    """

    def __init__(self, problem: Problem, blocks: Blocks, words: Words, keeps_slopes: bool = False):
        lanes, rows, vectors = words.lanes, blocks.tile_rows, blocks.tile_vectors
        self.mask = masks = Mask(problem, lanes)
        self.products = products = RowProducts(words, blocks, problem.head)
        self.tile_keys, self.pitch = tile_keys, pitch = vectors * lanes, blocks.block_keys // lanes
        floats, tanh, self.Cap = Elements("float32", lanes), tangent(problem), Parameters(problem).Cap

        @script
        def hides_tile(mask: masks.pointer, strip: ~i64, key: i32) -> bool:
            keys = smaller(cast(strip[ANY_END], i32) - key, i32(tile_keys))
            return masks.hides(mask + key, strip + MASK, FIELDS, rows, keys)

        @script
        def find_tiles(tiles: ~i32, mask: masks.pointer, strip: ~i64, start: i32):
            """Those that the strip's spans touch, less any at either end that the mask hides, as padding does."""
            tiles[0] = larger(cast(strip[ANY_FIRST], i32) - start, 0) // tile_keys
            tiles[1] = ceil_div(smaller(cast(strip[ANY_END], i32) - start, i32(blocks.block_keys)), tile_keys)
            if masks.given:
                while tiles[0] < tiles[1] and hides_tile(mask, strip, start + tiles[0] * tile_keys):
                    tiles[0] += 1
                while tiles[0] < tiles[1] and hides_tile(mask, strip, start + (tiles[1] - 1) * tile_keys):
                    tiles[1] -= 1

        @script
        def cap_tile(scores: ~vec, softcap: f32):
            for i in range(rows):
                for j in in_registers(vectors):
                    bent = tanh(scores[i * pitch + j])
                    scores[i * pitch + j] = bent * softcap
                    if keeps_slopes:
                        scores[(rows + i) * pitch + j] = 1.0 - bent * bent

        @script
        def mask_tile(scores: ~vec, tops: ~vec, mask: masks.pointer, strip: ~i64, key: i32):
            is_whole = strip[ALL_FIRST] <= key and key + tile_keys <= strip[ALL_END]
            for i in range(rows):
                row = strip + i * FIELDS
                for j in in_registers(vectors):
                    score, first = scores + i * pitch + j, key + j * lanes
                    count = lanes if is_whole else cast(row[END], i32) - first
                    if masks.given:
                        score[0] = masks.apply(score[0], mask + row[MASK] + first, count)
                    if not is_whole:
                        score[0] = keep_between(score[0], cast(row[FIRST], i32) - first, count, -math.inf)
                    tops[i] = maximum(score[0], tops[i])

        @script
        def compute(
            scores: ~vec,
            tops: ~vec,
            q: ~vec,
            keys: ~vec,
            mask: masks.pointer,
            strip: ~i64,
            start: i32,
            tiles: ~i32,
            scale: f32,
            cap: self.Cap,
        ):
            """Fills those tiles of `scores`, and gives each row's maxima, lane by lane."""
            for i in in_registers(rows):
                tops[i] = splat(-math.inf)
            for n in range(tiles[1] - tiles[0]):
                t = tiles[0] + n
                if problem.capped:
                    products.multiply(scores, q, keys, t, scale / cap[0])
                    cap_tile(scores + t * vectors, *cap)
                else:
                    products.multiply(scores, q, keys, t, scale)
                mask_tile(scores + t * vectors, tops, mask, strip, start + t * tile_keys)

        @script
        def export(dense: ~f32, scores: ~vec, strip: ~i64, start: i32, tiles: ~i32):
            """Copies those tiles to a tensor of all the scores."""
            for i in range(rows):
                row = strip + i * FIELDS
                for n in range((tiles[1] - tiles[0]) * vectors):
                    j = tiles[0] * vectors + n
                    key = start + j * lanes
                    floats.store(dense + row[SCORES] + key, scores[i * pitch + j], row[END] - key)

        self.find_tiles, self.compute, self.export = find_tiles, compute, export
