"""Attention's schedules on the CPU."""

import math
from typing import Any, NamedTuple

from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import Target, ceil_div, panel_shape

_STAGED_FLOATS = 96 << 10  # a block's queries, outputs, keys and values: 384 KiB of stack, to fit in L2
_MIN_SPLIT_KEYS = 128
_MIN_SPLIT_ROWS = 48
_FORWARD_STACK_BYTES, _BACKWARD_STACK_BYTES = 7 << 17, 23 << 17  # 1 and 3 MiB, less room for the small arrays
_ROW_RECORD_FLOATS = 24


class Blocks(NamedTuple):
    """For the forward and the backward pass."""

    lanes: int
    tile_rows: int
    tile_vectors: int
    """With `tile_rows`, the accumulators of a product, which fill most of the registers."""
    block_rows: int
    """The most query rows that share one staging of the keys and values."""
    block_keys: int
    tasks: int = 4
    """For each thread. Forward's blocks shrink until there are this many, so that threads finish together."""

    def splits(self, sizes: Sizes, processors: int) -> int:
        """Each split has its own sums of dK and dV, so there are as few as keep nine tenths of the threads busy."""
        heads, most = sizes.batch * sizes.kv_heads, ceil_div(sizes.group * sizes.queries, _MIN_SPLIT_ROWS)
        splits = 1
        while splits < most and heads * splits < 0.9 * ceil_div(heads * splits, processors) * processors:
            splits += 1
        return splits

    def padded(self, width: int) -> int:
        """The floats in a row of whole panels."""
        return math.prod(panel_shape(width, self.tile_vectors, self.lanes)) * self.lanes

    def key_floats(self, problem: Problem) -> int:
        """The sums of one key and its value."""
        return self.padded(problem.head) + self.padded(problem.value_head)

    def key_room(self, keys: Any) -> Any:
        """Keys are summed in whole tiles."""
        return ceil_div(keys, self.tile_rows) * self.tile_rows

    def forward_stack_bytes(self, problem: Problem) -> int:
        """The staged rows and keys, each row's state, and a strip's scores and weights."""
        staged = (self.block_rows + self.block_keys) * self.key_floats(problem)
        states = self.block_rows * (_ROW_RECORD_FLOATS + 2 * self.lanes)
        return 4 * (staged + states + 2 * self.tile_rows * self.block_keys)

    def backward_stack_bytes(self, problem: Problem) -> int:
        """Q and its gradient are staged in two layouts and K too, beside dQ, V, and the block's P and dS."""
        head, both = self.padded(problem.head), self.key_floats(problem)
        staged = self.block_rows * (2 * both + head) + self.block_keys * (both + head)
        return 4 * (staged + 2 * self.block_rows * self.block_keys)

    def scratch_floats(self, problem: Problem, sizes: Sizes, splits: int) -> int:
        return sizes.batch * sizes.kv_heads * splits * self.key_room(sizes.keys) * self.key_floats(problem)


class Decode(NamedTuple):
    accumulators: int
    block_keys: int
    prefetches: bool = True

    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """As few as give every thread the same amount of work."""
        if heads >= 8 * processors:
            return 1
        return max(min(processors // math.gcd(heads, processors), keys // _MIN_SPLIT_KEYS), 1)


def _blocks(target: Target, rows: int, keys: int, vectors: int | None = None) -> Blocks:
    """A tile takes 12 of AVX2's 16 registers, or 24 of AVX-512's 32. It has 6 rows unless `vectors` is given."""
    vectors = vectors or target.lanes // 4
    tile_rows = target.lanes * 3 // 2 // vectors
    return Blocks(target.lanes, tile_rows, vectors, max(ceil_div(rows, tile_rows), 1) * tile_rows, keys)


def _in_threes(problem: Problem, default: Blocks, target: Target) -> list[Blocks]:
    """Tiles that are three vectors wide, for the heads that they cover with no more padding."""
    blocks = _blocks(target, default.block_rows, ceil_div(default.block_keys, 96) * 96, vectors=3)
    fills_tiles = blocks.padded(problem.value_head) % (3 * target.lanes) == 0
    return [blocks] if fills_tiles and blocks.key_floats(problem) <= default.key_floats(problem) else []


def forward_space(problem: Problem, target: Target) -> list[Blocks]:
    usual_tokens = min(_STAGED_FLOATS // (problem.head + problem.value_head), 768)

    def staging(size: float, key_share: float) -> Blocks:
        """`size` scales what a block stages, for a larger or a smaller L2."""
        tokens = int(usual_tokens * size)
        keys = max(int(tokens * key_share) // 64, 1) * 64
        return _blocks(target, tokens - keys, keys)

    default = staging(1, 1 / 3)
    others = [
        *_in_threes(problem, default, target),
        staging(2, 1 / 4),
        default._replace(tasks=1),
        staging(1, 1 / 6),
        staging(1, 1 / 2),
        default._replace(tasks=16),
        staging(1.5, 1 / 3),
        staging(0.5, 1 / 3),
    ]
    fitting = (blocks for blocks in others if blocks.forward_stack_bytes(problem) <= _FORWARD_STACK_BYTES)
    return list(dict.fromkeys([default, *fitting]))


def backward_space(problem: Problem, target: Target) -> list[Blocks]:
    """A block's keys are whole tiles either way round, and whole runs of dropout's."""
    keys = 96 if target.lanes == 8 else 192
    default = _blocks(target, 96, keys)
    shapes = (96, 2 * keys), (192, keys), (192, 2 * keys), (48, keys), (384, keys), (48, 2 * keys)
    others = [*_in_threes(problem, default, target), *(_blocks(target, *shape) for shape in shapes)]
    return [default, *(blocks for blocks in others if blocks.backward_stack_bytes(problem) <= _BACKWARD_STACK_BYTES)]


def decode_space(problem: Problem, target: Target) -> list[Decode]:
    """The default leaves a quarter of the registers for operands."""
    registers = 2 * target.lanes
    default = Decode(accumulators=registers * 3 // 4, block_keys=64)
    return [
        default,
        default._replace(accumulators=registers),
        default._replace(block_keys=128),
        default._replace(block_keys=32),
        default._replace(accumulators=registers // 2),
        default._replace(prefetches=False),
        default._replace(block_keys=256),
    ]
