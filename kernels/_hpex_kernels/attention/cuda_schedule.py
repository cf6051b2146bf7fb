"""Tile shapes for attention on CUDA."""

from collections.abc import Iterable
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple

from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import ITEM_BYTES, Schedule, Target, ceil_div

NOTE_BYTES = 32
"""At the end of a sweep's shared memory, for the block's position, which would otherwise take registers."""
SPAN_BYTES = 8
ROW_NOTE_BYTES = 16
"""What the backward pass notes of a query: its top, the reciprocal of its total, and its delta, padded."""
_EXTRAS_NOTE_BYTES = 48
_MMA_ROWS = 16
_RESERVED_SHARED = 1 << 10  # what the driver adds to each block
_LEAST_SPLIT_TILES = 2  # a shorter split would spend more on its partial result than it saves
_LEAST_SPLIT_STEPS = 4  # the same for the backward pass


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

    def span_start(self, problem: Problem) -> int:
        """The output takes over the shared memory before it when the sweep ends."""
        return max(self.sweep_bytes(problem), self.rows * self.values * ITEM_BYTES[problem.out_dtype])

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


def _slice_width(problem: Problem) -> int:
    """A lane has half as many sums as its block has channels, and float32 needs more registers beside them."""
    slices = ceil_div(problem.value_head, 128 if problem.dtype == "float32" else 256)
    return padded(ceil_div(problem.value_head, slices))


def _is_lean(problem: Problem) -> bool:
    """The others need registers for addresses, loaded values, random bits, scales and widened operands."""
    return problem.aligned and problem.mask is None and not problem.dropout and not problem.is_scaled


def _is_plain(problem: Problem) -> bool:
    return _is_lean(problem) and not (problem.spans or problem.keeps)


def _forward_shapes(problem: Problem) -> list[tuple[int, int, int, bool]]:
    """Rows, keys, warps, and whether the queries are held.

    A warp with 32 rows uses each `ldmatrix` of keys and values twice, so it is the default wherever its sums fit.
    """
    width = max(padded(problem.head), _slice_width(problem))
    lean = _is_lean(problem)
    if problem.dtype == "float32":
        has_room = _slice_width(problem) < 128 or _is_plain(problem)
        return [(64, 32 if has_room else 16, 4, False), (64, 16, 4, False)]
    if width <= 64:
        return [(128, 128 if lean else 64, 4, False), (128, 64, 4, True), (64, 64, 4, True)]
    if width <= 128 and problem.is_scaled and (problem.dropout or not problem.aligned):
        return [(128, 64, 8, False), (64, 64, 4, False)]
    if width <= 128:
        return [(128, 64 if lean else 32, 4, False), (128, 64, 8, True), (64, 64, 4, True)]
    keys = 64 if lean and width <= 256 else 32
    return [(128, keys, 8, False), (64, keys, 4, False)]


def _further_forward_shapes(problem: Problem) -> list[tuple[int, int, int, bool, int]]:
    """Those that are never the default, each with its stages too. A second stage takes registers as well as shared
    memory, so it goes only to warps of 16 rows."""
    width = max(padded(problem.head), _slice_width(problem))
    if problem.dtype == "float32":
        keys = 32 if _slice_width(problem) <= (96 if _is_plain(problem) else 64) else 16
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
    if _is_lean(problem):
        shapes = [(128, 128, 8, width <= 64, 1), *shapes, (64, 128, 4, width <= 64, 1)]
    return shapes


def _first(fitting: Iterable[Schedule], count: int | None = None) -> list[Schedule]:
    return list(dict.fromkeys(fitting))[:count]


def forward_space(problem: Problem, target: Target) -> list[Tiles]:
    def shaped(rows: int, keys: int, warps: int, held: bool, stages: int = 1) -> Tiles:
        return Tiles(rows, keys, _slice_width(problem), warps, stages=stages, held=held)

    def fitting(shapes: Iterable[tuple[Any, ...]]) -> Iterable[Tiles]:
        return (tiles for tiles in starmap(shaped, shapes) if tiles.forward_bytes(problem) <= target.shared_bytes)

    shapes = _forward_shapes(problem)
    last_resorts = [(64, 32, 4, False), (64, 16, 4, False), (32, 16, 2, False), (16, 16, 1, False)]
    usual = _first(fitting(shapes + last_resorts), len(set(shapes)))
    return _first([*usual, *fitting(_further_forward_shapes(problem))])


def decode_space(problem: Problem, target: Target) -> list[Tiles]:
    """Decoding waits on memory, so it wants many bytes in flight: two stages, and at least two blocks if they fit."""
    held = problem.dtype != "float32" and padded(problem.head) <= 128
    key_bytes = (padded(problem.head) + _slice_width(problem)) * ITEM_BYTES[problem.dtype]
    warp_keys = 32 if key_bytes <= 256 else 16

    def shaped(warps: int, stages: int) -> Tiles:
        tiles = Tiles(_MMA_ROWS, warp_keys * warps, _slice_width(problem), 1, warps, stages, held)
        resident = (target.shared_bytes + _RESERVED_SHARED) // (tiles.decode_bytes(problem) + _RESERVED_SHARED)
        return tiles._replace(resident=min(resident, tiles.blocks_by_registers))

    def fitting(*shapes: tuple[int, int]) -> list[Tiles]:
        return [tiles for tiles in starmap(shaped, shapes) if tiles.resident]

    usual = fitting((4, 2), (4, 1), (2, 2), (2, 1), (1, 2), (1, 1))
    default, *others = sorted(usual, key=lambda tiles: tiles.resident < 2)
    other_splits = [default._replace(waves=2), default._replace(resident=1), default._replace(waves=4)]
    return _first([default, *others[:2], *other_splits, *fitting((4, 3), (2, 3), (4, 2), (2, 4))])


def _backward_width(channels: int) -> int:
    """Wider heads leave room for fewer keys, so more warps must divide their channels."""
    unit = 32 if channels <= 128 else 64 if channels <= 256 else 128
    return ceil_div(channels, unit) * unit


class Scratch(NamedTuple):
    """Where each part of the backward pass's scratch starts, in floats. The sums of dq, if any, come first."""

    notes: Any
    hulls: Any
    partials: Any


class BackwardTiles(NamedTuple):
    """One step takes `rows` queries and `keys` keys. A block keeps a tile of the one, and sweeps over the other."""

    rows: int
    keys: int
    head: int
    value_head: int
    """The widths of the shared tiles."""
    stages: int
    """Tiles of what is swept, in shared memory at once."""
    cramped: bool = False
    """Whether keys and values take turns in one place, as float32's widest heads must in 99 KiB."""
    warps: int = 8
    """With 255 registers a thread, eight fill a multiprocessor."""
    waves: int = 3
    """For `splits`: how many blocks each multiprocessor should get."""

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def note_bytes(self, problem: Problem) -> int:
        return self.rows * (ROW_NOTE_BYTES + SPAN_BYTES * problem.spans)

    def query_bytes(self, problem: Problem) -> int:
        """A tile of queries, the gradients of their outputs, and their notes."""
        return self.rows * (self.head + self.value_head) * ITEM_BYTES[problem.dtype] + self.note_bytes(problem)

    def key_bytes(self, problem: Problem) -> int:
        width = max(self.head, self.value_head) if self.cramped else self.head + self.value_head
        return self.keys * width * ITEM_BYTES[problem.dtype]

    def score_bytes(self, problem: Problem) -> int:
        return self.rows * self.keys * ITEM_BYTES[problem.dtype]

    def prepare_bytes(self, problem: Problem) -> int:
        return 2 * self.rows * self.value_head * ITEM_BYTES[problem.dtype]

    def key_sweep_bytes(self, problem: Problem) -> int:
        sides = self.key_bytes(problem) + self.stages * self.query_bytes(problem)
        return 2 * self.score_bytes(problem) + sides + NOTE_BYTES

    def query_sweep_bytes(self, problem: Problem) -> int:
        return self.score_bytes(problem) + self.stages * self.key_bytes(problem) + self.query_bytes(problem)

    def shared_bytes(self, problem: Problem) -> int:
        second_sweep = self.query_sweep_bytes(problem) if problem.deterministic else 0
        return max(self.prepare_bytes(problem), self.key_sweep_bytes(problem), second_sweep)

    def query_tiles(self, sizes: Sizes) -> Any:
        """In all heads. This and the next two also take Hidet's expressions."""
        return sizes.batch * sizes.kv_heads * sizes.group * ceil_div(sizes.queries, self.rows)

    def key_tiles(self, sizes: Sizes) -> Any:
        return sizes.batch * sizes.kv_heads * ceil_div(sizes.keys, self.keys)

    def scratch(self, problem: Problem, sizes: Sizes) -> Scratch:
        tiles = self.query_tiles(sizes)
        notes = tiles * (0 if problem.deterministic else self.rows * self.head)
        hulls = notes + tiles * (self.note_bytes(problem) // 4)
        return Scratch(notes, hulls, hulls + ceil_div(tiles, 2) * (4 * problem.spans))

    @property
    def partial_floats(self) -> int:
        """One split's share of a tile's dk and dv."""
        return self.keys * (self.head + self.value_head)

    def splits(self, sizes: Sizes, processors: int) -> int:
        """Enough for a few waves of blocks, so that short ones can fill in behind the long."""
        room = self.waves * processors // self.key_tiles(sizes)
        return max(min(room, sizes.group * ceil_div(sizes.queries, self.rows) // _LEAST_SPLIT_STEPS), 1)

    def scratch_floats(self, problem: Problem, sizes: Sizes, splits: int) -> int:
        partials = self.key_tiles(sizes) * splits * self.partial_floats if splits > 1 else 0
        return self.scratch(problem, sizes).partials + partials


def _thread_sums(tiles: BackwardTiles) -> int:
    """A thread holds its sums of dk and dv throughout, and beside them first two tiles of scores and then dq."""
    passing = max(2 * tiles.rows * tiles.keys, tiles.rows * tiles.head)
    return (tiles.partial_floats + passing) // tiles.threads


def _fits_registers(problem: Problem, tiles: BackwardTiles) -> bool:
    # Split operands, the addresses of `dscores`, or the scales and amax_ds, take more.
    if problem.dtype == "float32" or problem.keeps or problem.is_scaled:
        return _thread_sums(tiles) <= 128
    return _thread_sums(tiles) <= (160 if problem.dropout and tiles.head + tiles.value_head > 256 else 192)


def _spares_registers(problem: Problem, tiles: BackwardTiles) -> bool:
    """With one stage, or with four warps that each copy twice as much, a thread keeps more addresses."""
    if problem.dtype == "float32":
        return tiles.rows * tiles.keys <= 8 * tiles.threads and _thread_sums(tiles) <= 96
    return _thread_sums(tiles) <= (192 if _is_plain(problem) else 128)


def backward_space(problem: Problem, target: Target) -> list[BackwardTiles]:
    """The largest tiles first. More keys also mean fewer atomic additions to dq."""
    widths = _backward_width(problem.head), _backward_width(problem.value_head)
    if problem.dtype == "float32":
        shapes = [(64, 64), (32, 64), (32, 32), (16, 32), (16, 16)]
    else:
        shapes = [(64, 128), (64, 64), (32, 64), (32, 32), (16, 32)]
        if _is_lean(problem) and not problem.spans:
            shapes.insert(0, (128, 128))

    def fits(tiles: BackwardTiles) -> bool:
        is_smallest = (tiles.rows, tiles.keys) == shapes[-1]
        return tiles.shared_bytes(problem) <= target.shared_bytes and (is_smallest or _fits_registers(problem, tiles))

    staged = ([BackwardTiles(*shape, *widths, stages) for stages in (2, 1)] for shape in shapes)
    space = [tiles for choices in staged for tiles in _first(filter(fits, choices), 1)]
    default, *smaller = space or [BackwardTiles(16, 16, *widths, stages=1, cramped=True)]
    other_splits = [default._replace(waves=waves) for waves in (1, 6)]
    # With half the warps or one stage, a multiprocessor may have room for a second block.
    narrow = (tiles._replace(warps=4) for tiles in smaller)
    one_stage = (tiles._replace(stages=1) for tiles in space[:3])
    lighter = (_first(filter(partial(_spares_registers, problem), variants), 2) for variants in (narrow, one_stage))
    return _first([default, *smaller[:1], *other_splits, *chain(*lighter), *smaller[1:2]])
