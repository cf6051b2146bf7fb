"""Decoding's two products, which read keys and values in place. While one is multiplied the other is prefetched."""

from hidet.lang import f32, i32, meta, register_tensor

from _hpex_kernels.attention.cpu.pages import KeyRows
from _hpex_kernels.attention.cpu_schedule import Decode
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cpu.elements import CACHE_LINE
from _hpex_kernels.lib.cpu.loops import chunks, in_registers
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.transpose import lane_summer
from _hpex_kernels.lib.cpu.vector import pin, prefetch, splat, vec
from _hpex_kernels.lib.script import script, smaller


def tile_rows(problem: Problem, schedule: Decode) -> int:
    """The rows in equal tiles, each small enough to leave two accumulators a row."""
    return ceil_div(problem.rows, ceil_div(problem.rows, schedule.accumulators // 2))


def key_multiplier(problem: Problem, schedule: Decode, words: Words):
    """A function for the products of every row with a vector's worth of keys, of which `count` exist."""
    lanes, rows, head_vectors = words.lanes, tile_rows(problem, schedule), words.vectors(problem.head)
    row_tiles, keys = ceil_div(problem.rows, rows), 4 if 4 * rows + 4 <= schedule.accumulators else 2
    sum_each, prefetch_value = lane_summer(lanes), words.elements.row_prefetcher(problem.value_head)
    pointer, at, Steps = words.elements.pointer, KeyRows(problem).at, KeyRows(problem).Steps

    @script
    def multiply_keys(products: ~vec, q: ~vec, k: pointer, k_steps: Steps, v: pointer, v_steps: Steps, count: i32):
        unsummed = register_tensor(vec, [row_tiles * rows, lanes])
        for step in range(lanes // keys):
            key_rows = [at(k, k_steps, smaller(step * keys + j, count - 1)) for j in range(keys)]
            if schedule.prefetches:
                for j in in_registers(keys):
                    prefetch_value(at(v, v_steps, step * keys + j))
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


def value_adder(problem: Problem, schedule: Decode, words: Words):
    """A function for `sums = sums * decays + weights @ values`, over `count` keys."""
    lanes, rows, values = words.lanes, tile_rows(problem, schedule), words.elements
    row_tiles, out_vectors = ceil_div(problem.rows, rows), ceil_div(problem.value_head, lanes)
    vectors = min(8 if rows == 1 else 4 if 4 * rows + 4 <= schedule.accumulators else 2, out_vectors)
    passes, line = row_tiles * ceil_div(out_vectors, vectors), CACHE_LINE // ITEM_BYTES[problem.dtype]
    key_lines = ceil_div(problem.head, line)
    lines_a_pass, at, Steps = ceil_div(key_lines, passes), KeyRows(problem).at, KeyRows(problem).Steps

    @script
    def add_values(
        sums: ~vec,
        decays: ~vec,
        weights: ~f32,
        v: values.pointer,
        v_steps: Steps,
        count: i32,
        next_k: values.pointer,
        k_steps: Steps,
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
                    if schedule.prefetches:
                        for n in in_registers(lines_a_pass):
                            prefetch(at(fetched, k_steps, key) + n * line)
                    for j in in_registers(vectors):
                        held[j] = pin(values.load(at(v, v_steps, key) + column + j * lanes, columns - j * lanes))
                    for i, j in in_registers(rows, vectors):
                        tile[i, j] += held[j] * weights[(row_tile * rows + i) * schedule.block_keys + key]
                for i, j in in_registers(rows, vectors):
                    row, vector = row_tile * rows + i, column // lanes + j
                    if row < problem.rows and vector < out_vectors:
                        sums[row * out_vectors + vector] = sums[row * out_vectors + vector] * decays[row] + tile[i, j]

    return add_values
