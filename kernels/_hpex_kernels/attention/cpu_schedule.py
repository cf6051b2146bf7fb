"""Attention's schedules on the CPU."""

import math
from typing import NamedTuple

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div

_STAGED_FLOATS = 96 << 10  # a block's queries, outputs, keys and values: 384 KiB of stack, to fit in L2
_MIN_SPLIT_KEYS = 128


class Forward(NamedTuple):
    tile_rows: int
    tile_vectors: int
    """With `tile_rows`, the accumulators of a product, which fill most of the registers."""
    block_rows: int
    """The most query rows that share one staging of the keys and values."""
    block_keys: int


class Decode(NamedTuple):
    accumulators: int
    block_keys: int

    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """As few as give every thread the same amount of work."""
        if heads >= 8 * processors:
            return 1
        return max(min(processors // math.gcd(heads, processors), keys // _MIN_SPLIT_KEYS), 1)


def forward_space(problem: Problem, target: Target) -> list[Forward]:
    tile_rows, tile_vectors = 6, target.lanes // 4  # 12 of AVX2's 16 registers, and 24 of AVX-512's 32
    tokens = min(_STAGED_FLOATS // (problem.head + problem.value_head), 768)

    def with_keys(share: float) -> Forward:
        keys = max(int(tokens * share) // 64, 1) * 64
        return Forward(tile_rows, tile_vectors, max(ceil_div(tokens - keys, tile_rows), 1) * tile_rows, keys)

    return list(dict.fromkeys(with_keys(share) for share in (1 / 3, 1 / 2, 1 / 6)))


def decode_space(problem: Problem, target: Target) -> list[Decode]:
    return [Decode(accumulators=target.lanes * 3 // 2, block_keys=keys) for keys in (64, 128)]
