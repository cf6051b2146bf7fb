"""Tile shapes for attention's forward pass and for decoding, on CUDA."""

from collections.abc import Iterable
from itertools import starmap
from typing import Any, NamedTuple

from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import ITEM_BYTES, Schedule, Target, ceil_div

NOTE_BYTES = 32
"""At the end of a sweep's shared memory, for the block's position, which would otherwise take registers."""
SPAN_BYTES = 8
MASK_NOTE_BYTES = 32
_EXTRAS_NOTE_BYTES = 48
_MMA_ROWS = 16
_RESERVED_SHARED = 1 << 10  # what the driver adds to each block
_LEAST_SPLIT_TILES = 2  # a shorter split would spend more on its partial result than it saves
LEAST_SPLIT_KEYS = 512  # the same for the forward kernel, whose partial results have many more rows
SPLIT_COST_KEYS = 256
"""As many keys as take about as long as a block's start, and the writing and merging of its partial result."""
_FORWARD_WAVES = 3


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
    waves: int = 1
    """For `splits`: how many times over the blocks may fill the GPU."""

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

    def mask_pitch(self, problem: Problem) -> int:
        """The bytes of a staged row, with a chunk for its skew, and padded so that a warp's rows miss each other."""
        chunks = self.keys * ITEM_BYTES[problem.mask or "bool"] // 16
        return 16 * (chunks + 2 if problem.mask == "float32" else chunks + 1 | 1)

    def mask_bytes(self, problem: Problem) -> int:
        return self.stages * self.rows * self.mask_pitch(problem) + MASK_NOTE_BYTES if problem.mask else 0

    def span_start(self, problem: Problem) -> int:
        """The output takes over the shared memory before it when the sweep ends."""
        swept = self.sweep_bytes(problem) + self.mask_bytes(problem)
        return max(swept, self.rows * self.values * ITEM_BYTES[problem.out_dtype])

    def span_bytes(self, problem: Problem) -> int:
        return self.rows * SPAN_BYTES * problem.spans

    def extras_bytes(self, problem: Problem) -> int:
        """The spans, and behind them a note for all that training adds."""
        return self.span_bytes(problem) + _EXTRAS_NOTE_BYTES if problem.spans or problem.dropout or problem.keeps else 0

    def forward_bytes(self, problem: Problem) -> int:
        return self.span_start(problem) + self.extras_bytes(problem) + NOTE_BYTES

    @property
    def part_floats(self) -> int:
        """One warp's partial result for one row. The padding also puts neighbouring rows in different banks."""
        return self.values + 8

    def decode_bytes(self, problem: Problem) -> int:
        return max(self.sweep_bytes(problem), self.key_warps * self.rows * self.part_floats * 4)

    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """As many as still run in `waves` turns."""
        room = self.waves * processors * self.resident // (heads * ceil_div(rows, self.rows))
        return max(min(room, ceil_div(keys, self.keys) // _LEAST_SPLIT_TILES), 1)

    def forward_splits(self, problem: Problem, sizes: Sizes, processors: int) -> int:
        """The number that ends soonest, among those that fill from one to `waves` turns of the GPU."""
        blocks, places = query_tiles(sizes, self.rows) * self.slices(problem), processors * self.resident
        keys = keys_in_sight(problem, sizes)
        counts = (max(min(turns * places // blocks, keys // LEAST_SPLIT_KEYS), 2) for turns in range(1, self.waves + 1))
        return min(counts, key=lambda splits: ceil_div(blocks * splits, places) * (keys / splits + SPLIT_COST_KEYS))


def query_tiles(sizes: Sizes, rows: int) -> int:
    return int(sizes.batch * sizes.kv_heads * sizes.group * ceil_div(sizes.queries, rows))


def keys_in_sight(problem: Problem, sizes: Sizes) -> int:
    """The most that a tile can have. Only the device knows the spans."""
    return min(sizes.keys, sizes.queries) if problem.causal else sizes.keys


def _resident(tiles: Tiles, shared_bytes: int, target: Target) -> int:
    return min((target.shared_bytes + _RESERVED_SHARED) // (shared_bytes + _RESERVED_SHARED), tiles.blocks_by_registers)


def _slice_width(problem: Problem) -> int:
    """A lane has half as many sums as its block has channels, and float32 needs more registers beside them."""
    slices = ceil_div(problem.value_head, 128 if problem.dtype == "float32" else 256)
    return padded(ceil_div(problem.value_head, slices))


def is_lean(problem: Problem) -> bool:
    """The others need registers for addresses, loaded values, random bits, scales, tangents and widened operands."""
    return problem.aligned and problem.mask is None and not (problem.dropout or problem.is_scaled or problem.capped)


def is_plain(problem: Problem) -> bool:
    return is_lean(problem) and not (problem.spans or problem.keeps)


def _has_registers_for_long_steps(problem: Problem) -> bool:
    """A staged mask takes the last few, so it leaves none for wider loads, other edges or stores of the scores."""
    has_edges = problem.causal or problem.spans or any(padded(n) != n for n in (problem.head, problem.value_head))
    if problem.mask and (problem.mask == "float32" or has_edges or problem.keeps == "scores"):
        return False
    return is_lean(problem._replace(mask=None))


def _forward_shapes(problem: Problem, long_steps: bool) -> list[tuple[int, int, int, bool]]:
    """Rows, keys, warps, and whether the queries are held.

    A warp with 32 rows uses each `ldmatrix` of keys and values twice, so it is the default wherever its sums fit.
    """
    width = max(padded(problem.head), _slice_width(problem))
    if problem.dtype == "float32":
        is_sliced = problem.value_head > _slice_width(problem)  # which takes registers for the first channel
        has_room = _slice_width(problem) < (96 if is_sliced else 128) or is_plain(problem)
        return [(64, 32 if has_room else 16, 4, False), (64, 16, 4, False)]
    if width <= 64:
        return [(128, 128 if long_steps else 64, 4, False), (128, 64, 4, True), (64, 64, 4, True)]
    if width <= 128 and problem.is_scaled and (problem.dropout or not problem.aligned):
        return [(128, 64, 8, False), (64, 64, 4, False)]
    if width <= 128:
        return [(128, 64 if long_steps else 32, 4, False), (128, 64, 8, True), (64, 64, 4, True)]
    keys = 64 if long_steps and width <= 256 else 32
    return [(128, keys, 8, False), (64, keys, 4, False)]


def _further_forward_shapes(problem: Problem) -> list[tuple[int, int, int, bool, int]]:
    """Those that are never the default, each with its stages too. A second stage takes registers as well as shared
    memory, so it goes only to warps of 16 rows."""
    width = max(padded(problem.head), _slice_width(problem))
    if problem.dtype == "float32":
        keys = 32 if _slice_width(problem) <= (96 if is_plain(problem) else 64) else 16
        return [(128, keys, 8, False, 1), (64, 16, 4, False, 2), (128, 16, 8, False, 2), (32, 16, 2, False, 1)]
    if width > 128:
        return [
            (128, 32, 8, False, 1),
            (64, 32, 4, False, 1),
            (128, 16, 8, False, 2),
            (64, 16, 4, False, 2),
            (32, 16, 2, False, 1),
        ]
    shapes = [(128, 64, 8, width <= 64, 2), (64, 64, 4, width <= 64, 2), (64, 32, 4, True, 2), (32, 32, 2, True, 1)]
    if is_lean(problem):
        shapes = [(128, 128, 8, width <= 64, 1), *shapes, (64, 128, 4, width <= 64, 1)]
    return shapes


def first_distinct(fitting: Iterable[Schedule], count: int | None = None) -> list[Schedule]:
    return list(dict.fromkeys(fitting))[:count]


def forward_space(problem: Problem, target: Target) -> list[Tiles]:
    def shaped(rows: int, keys: int, warps: int, held: bool, stages: int = 1) -> Tiles:
        tiles = Tiles(rows, keys, _slice_width(problem), warps, stages=stages, held=held)
        if problem.split:
            return tiles._replace(resident=_resident(tiles, tiles.forward_bytes(problem), target), waves=_FORWARD_WAVES)
        return tiles

    def fitting(shapes: Iterable[tuple[Any, ...]]) -> Iterable[Tiles]:
        return (tiles for tiles in starmap(shaped, shapes) if tiles.forward_bytes(problem) <= target.shared_bytes)

    def resident(shape: tuple[Any, ...]) -> int:
        return _resident(tiles := shaped(*shape), tiles.forward_bytes(problem), target)

    shapes = _forward_shapes(problem, _has_registers_for_long_steps(problem))
    if problem.mask:  # its tile grows with the step, which is not worth a resident block
        shorter = _forward_shapes(problem, long_steps=False)
        shapes = shapes if resident(shapes[0]) >= max(resident(shorter[0]), 1) else shorter
    last_resorts = [(64, 32, 4, False), (64, 16, 4, False), (32, 16, 2, False), (16, 16, 1, False)]
    usual = first_distinct(fitting(shapes + last_resorts), len(set(shapes)))
    return first_distinct([*usual, *fitting(_further_forward_shapes(problem))])


def decode_space(problem: Problem, target: Target) -> list[Tiles]:
    """Decoding waits on memory, so it wants many bytes in flight: two stages, and at least two blocks if they fit."""
    held = problem.dtype != "float32" and padded(problem.head) <= 128
    key_bytes = (padded(problem.head) + _slice_width(problem)) * ITEM_BYTES[problem.dtype]
    warp_keys = 32 if key_bytes <= 256 else 16

    def shaped(warps: int, stages: int) -> Tiles:
        tiles = Tiles(_MMA_ROWS, warp_keys * warps, _slice_width(problem), 1, warps, stages, held)
        if problem.rows:  # the warps divide the rows instead, and each takes all of a step's keys
            keys = min(16 * warps, 64 if held else 16 if problem.dtype == "float32" else 32)
            tiles = tiles._replace(rows=problem.rows, keys=keys, row_warps=problem.rows // _MMA_ROWS, key_warps=1)
        return tiles._replace(resident=_resident(tiles, tiles.decode_bytes(problem), target))

    def fitting(*shapes: tuple[int, int]) -> list[Tiles]:
        return [tiles for tiles in starmap(shaped, shapes) if tiles.resident]

    usual = fitting((4, 2), (4, 1), (2, 2), (2, 1), (1, 2), (1, 1))
    if not usual:  # so many rows of so wide a head do not fit
        return decode_space(problem._replace(rows=0), target)
    default, *others = sorted(usual, key=lambda tiles: tiles.resident < 2)
    other_splits = [default._replace(waves=2), default._replace(resident=1), default._replace(waves=4)]
    return first_distinct([default, *others[:2], *other_splits, *fitting((4, 3), (2, 3), (4, 2), (2, 4))])
