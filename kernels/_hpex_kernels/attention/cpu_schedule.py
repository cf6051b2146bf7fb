"""Attention's schedules on the CPU."""

import math
from typing import Any, NamedTuple

from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import Target, ceil_div, panel_shape

_STAGED_FLOATS = 96 << 10  # a block's queries, outputs, keys and values: 384 KiB of stack, to fit in L2
_MIN_SPLIT_KEYS = 128
_MIN_SPLIT_ROWS = 48
_TILE_ROWS = 6  # by a quarter as many vectors as lanes: 12 of AVX2's 16 registers, and 24 of AVX-512's 32


class Blocks(NamedTuple):
    """For the forward and the backward pass."""

    lanes: int
    tile_rows: int
    tile_vectors: int
    """With `tile_rows`, the accumulators of a product, which fill most of the registers."""
    block_rows: int
    """The most query rows that share one staging of the keys and values."""
    block_keys: int

    def splits(self, sizes: Sizes, processors: int) -> int:
        """Each split has its own sums of dK and dV, so there are as few as keep nine tenths of the threads busy."""
        heads, most = sizes.batch * sizes.kv_heads, ceil_div(sizes.group * sizes.queries, _MIN_SPLIT_ROWS)
        splits = 1
        while splits < most and heads * splits < 0.9 * ceil_div(heads * splits, processors) * processors:
            splits += 1
        return splits

    def key_floats(self, problem: Problem) -> int:
        """The sums of one key and its value."""
        shapes = (panel_shape(width, self.tile_vectors, self.lanes) for width in (problem.head, problem.value_head))
        return sum(map(math.prod, shapes)) * self.lanes

    def key_room(self, keys: Any) -> Any:
        """Keys are summed in whole tiles."""
        return ceil_div(keys, self.tile_rows) * self.tile_rows

    def scratch_floats(self, problem: Problem, sizes: Sizes, splits: int) -> int:
        return sizes.batch * sizes.kv_heads * splits * self.key_room(sizes.keys) * self.key_floats(problem)


class Decode(NamedTuple):
    accumulators: int
    block_keys: int

    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """As few as give every thread the same amount of work."""
        if heads >= 8 * processors:
            return 1
        return max(min(processors // math.gcd(heads, processors), keys // _MIN_SPLIT_KEYS), 1)


def _blocks(target: Target, rows: int, keys: int) -> Blocks:
    return Blocks(target.lanes, _TILE_ROWS, target.lanes // 4, max(ceil_div(rows, _TILE_ROWS), 1) * _TILE_ROWS, keys)


def forward_space(problem: Problem, target: Target) -> list[Blocks]:
    tokens = min(_STAGED_FLOATS // (problem.head + problem.value_head), 768)

    def with_keys(share: float) -> Blocks:
        keys = max(int(tokens * share) // 64, 1) * 64
        return _blocks(target, tokens - keys, keys)

    return list(dict.fromkeys(with_keys(share) for share in (1 / 3, 1 / 2, 1 / 6)))


def backward_space(problem: Problem, target: Target) -> list[Blocks]:
    """A block's keys are whole tiles either way round, and whole runs of dropout's."""
    keys = 96 if target.lanes == 8 else 192
    return [_blocks(target, *shape) for shape in ((96, keys), (192, 192), (48, keys))]


def decode_space(problem: Problem, target: Target) -> list[Decode]:
    return [Decode(accumulators=target.lanes * 3 // 2, block_keys=keys) for keys in (64, 128)]
