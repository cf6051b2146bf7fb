"""Tile shapes for attention on CUDA."""

from collections.abc import Iterable
from typing import NamedTuple

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, Target, ceil_div

NOTE_BYTES = 16
"""At the end of the forward kernel's shared memory, for where its output goes."""
_MMA_ROWS = 16
_RESERVED_SHARED = 1 << 10  # what the driver adds to each block
_LEAST_SPLIT_TILES = 2  # a shorter split would spend more on its partial result than it saves


def padded(channels: int) -> int:
    """The width of the shared tile that holds so many channels."""
    return ceil_div(channels, 32) * 32


class Tiles(NamedTuple):
    rows: int
    """Query rows in one block."""
    keys: int
    """Keys that the block takes in one step."""
    values: int
    """Output channels in one block. Wider heads take several blocks, and each computes the scores."""
    row_warps: int
    """Warps that divide the rows."""
    key_warps: int = 1
    """Warps that divide each step's keys."""
    stages: int = 1
    """Tiles of keys, and of values, in shared memory at once."""
    held: bool = False
    """Whether the queries stay in registers. Otherwise each step reads them from shared memory."""
    resident: int = 1
    """For `splits`: how many blocks a multiprocessor can run at once."""

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    @property
    def blocks_by_registers(self) -> int:
        """How many blocks fit a multiprocessor when each thread has all 255 registers. It is the launch bound."""
        return 256 // self.threads

    def slices(self, problem: Problem) -> int:
        return ceil_div(problem.value_head, self.values)

    def sweep_bytes(self, problem: Problem) -> int:
        head = padded(problem.head)
        return (self.rows * head + self.stages * self.keys * (head + self.values)) * ITEM_BYTES[problem.dtype]

    def forward_bytes(self, problem: Problem) -> int:
        """The output takes over the shared memory when the sweep ends."""
        return max(self.sweep_bytes(problem), self.rows * self.values * ITEM_BYTES[problem.dtype]) + NOTE_BYTES

    @property
    def part_floats(self) -> int:
        """One warp's partial result for one row. The padding also puts neighbouring rows in different banks."""
        return self.values + 8

    def decode_bytes(self, problem: Problem) -> int:
        return max(self.sweep_bytes(problem), self.key_warps * self.rows * self.part_floats * 4)

    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """As many as still run all at once."""
        room = processors * self.resident // (heads * ceil_div(rows, self.rows))
        return max(min(room, ceil_div(keys, self.keys) // _LEAST_SPLIT_TILES), 1)


def _slice_width(problem: Problem) -> int:
    """A lane has half as many sums as its block has channels, and float32 needs more registers beside them."""
    slices = ceil_div(problem.value_head, 128 if problem.dtype == "float32" else 256)
    return padded(ceil_div(problem.value_head, slices))


def _forward_shapes(problem: Problem, target: Target) -> list[tuple[int, int, int, bool]]:
    """Rows, keys, warps, and whether the queries are held.

    A warp with 32 rows uses each `ldmatrix` of keys and values twice, so it is the default wherever its sums fit.
    """
    width = max(padded(problem.head), _slice_width(problem))
    if problem.dtype == "float32":
        return [(64, 32, 4, False), (64, 16, 4, False)]
    lean = problem.aligned and problem.mask is None  # the others need registers for addresses and loaded values
    if width <= 64:
        return [(128, 128 if lean else 64, 4, False), (128, 64, 4, True), (64, 64, 4, True)]
    if width <= 128:
        return [(128, 64 if lean else 32, 4, False), (128, 64, 8, True), (64, 64, 4, True)]
    keys = 64 if lean and width <= 256 else 32
    return [(128, keys, 8, False), (64, keys, 4, False)]


def _first(fitting: Iterable[Tiles], count: int) -> list[Tiles]:
    return list(dict.fromkeys(fitting))[:count]


def forward_space(problem: Problem, target: Target) -> list[Tiles]:
    shapes = _forward_shapes(problem, target)
    last_resorts = [(64, 32, 4, False), (64, 16, 4, False), (32, 16, 2, False), (16, 16, 1, False)]
    space = (
        Tiles(rows, keys, _slice_width(problem), warps, held=held) for rows, keys, warps, held in shapes + last_resorts
    )
    return _first((tiles for tiles in space if tiles.forward_bytes(problem) <= target.shared_bytes), len(set(shapes)))


def decode_space(problem: Problem, target: Target) -> list[Tiles]:
    """Decoding waits on memory, so it wants many bytes in flight: two stages, and at least two blocks if they fit."""
    held = problem.dtype != "float32" and padded(problem.head) <= 128
    key_bytes = (padded(problem.head) + _slice_width(problem)) * ITEM_BYTES[problem.dtype]
    warp_keys = 32 if key_bytes <= 256 else 16

    def shaped(warps: int, stages: int) -> Tiles:
        tiles = Tiles(_MMA_ROWS, warp_keys * warps, _slice_width(problem), 1, warps, stages, held)
        resident = (target.shared_bytes + _RESERVED_SHARED) // (tiles.decode_bytes(problem) + _RESERVED_SHARED)
        return tiles._replace(resident=min(resident, tiles.blocks_by_registers))

    space = [shaped(warps, stages) for warps in (4, 2, 1) for stages in (2, 1)]
    return _first(sorted((tiles for tiles in space if tiles.resident), key=lambda tiles: tiles.resident < 2), 3)
