"""Which weights dropout keeps. It depends on their position alone, so every pass, schedule and target agrees.

A weight has 16 random bits, and is kept if they reach `threshold`. It is then multiplied by `boost`, 1 / (1 - p).
One Philox call serves the eight keys of a row that a lane holds of a tensor core's results. Of each run of 32 keys,
call t takes the counter `(4 * run + t, query, head, batch)`, and its word w covers keys `8 * w + 2 * t` and the next,
low half first.
"""

from hidet.lang import attrs, cast, i8, i32, i64, register_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.philox import philox
from _hpex_kernels.lib.script import script, unrolled

RUN_KEYS, RUN_CALLS = 32, 4
_THREADS = 128


@script
def _write_flags(kept: ~i8, seed: i64, row: i32, call: i32, heads: i32, queries: i32, keys: i32, threshold: i32):
    words = register_tensor(u32, [4])
    words[0], words[1], words[2], words[3] = call, row % queries, row // queries % heads, row // queries // heads
    philox(words, seed)
    for word, half in unrolled(4, 2):
        key = call // RUN_CALLS * RUN_KEYS + 8 * word + 2 * (call % RUN_CALLS) + half
        if key < keys:
            kept[cast(row, i64) * keys + key] = cast(words[word] >> 16 * half & 0xFFFF, i32) >= threshold


def mask_on_cpu(problem: None, schedule: None, target: Target):
    @script
    def dropout_mask(seed: ~i64, kept: ~i8, rows: i64, heads: i64, queries: i64, keys: i64, threshold: i64):
        for row in parallel(rows):
            for call in range(ceil_div(keys, RUN_KEYS) * RUN_CALLS):
                _write_flags(kept, seed[0], row, call, heads, queries, keys, threshold)

    return [dropout_mask]


def mask_on_cuda(problem: None, schedule: None, target: Target):
    @script
    def dropout_mask(seed: ~i64, kept: ~i8, rows: i64, heads: i64, queries: i64, keys: i64, threshold: i64):
        attrs.cuda.grid_dim = ceil_div(rows * ceil_div(keys, RUN_KEYS) * RUN_CALLS, _THREADS)
        attrs.cuda.block_dim = _THREADS
        calls = ceil_div(keys, RUN_KEYS) * RUN_CALLS
        for thread in spatial(_THREADS).on(threadIdx.x):
            task = cast(blockIdx.x, i64) * _THREADS + thread
            if task < rows * calls:
                _write_flags(kept, seed[0], task // calls, task % calls, heads, queries, keys, threshold)

    return [dropout_mask]
