"""Tile shapes for attention's backward pass on CUDA."""

from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from _hpex_kernels.attention.cuda_schedule import NOTE_BYTES, SPAN_BYTES, first_distinct, is_lean, is_plain
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import ITEM_BYTES, Target, ceil_div

ROW_NOTE_BYTES = 16
"""What is noted of a query: its top, the reciprocal of its total, and its delta, padded."""
_LEAST_SPLIT_STEPS = 4  # a shorter split would spend more on its partial result than it saves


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
    if problem.capped:  # its slopes are a third tile of scores
        return _thread_sums(tiles) + tiles.rows * tiles.keys // tiles.threads <= (144 if problem.dropout else 168)
    return _thread_sums(tiles) <= (160 if problem.dropout and tiles.head + tiles.value_head > 256 else 192)


def _spares_registers(problem: Problem, tiles: BackwardTiles) -> bool:
    """With one stage, or with four warps that each copy twice as much, a thread keeps more addresses."""
    if problem.dtype == "float32":
        return tiles.rows * tiles.keys <= 8 * tiles.threads and _thread_sums(tiles) <= 96
    return _thread_sums(tiles) <= (192 if is_plain(problem) else 128)


def backward_space(problem: Problem, target: Target) -> list[BackwardTiles]:
    """The largest tiles first. More keys also mean fewer atomic additions to dq."""
    widths = _backward_width(problem.head), _backward_width(problem.value_head)
    if problem.dtype == "float32":
        shapes = [(64, 64), (32, 64), (32, 32), (16, 32), (16, 16)]
    else:
        shapes = [(64, 128), (64, 64), (32, 64), (32, 32), (16, 32)]
        if is_lean(problem) and not problem.spans:
            shapes.insert(0, (128, 128))

    def fits(tiles: BackwardTiles) -> bool:
        is_smallest = (tiles.rows, tiles.keys) == shapes[-1]
        return tiles.shared_bytes(problem) <= target.shared_bytes and (is_smallest or _fits_registers(problem, tiles))

    staged = ([BackwardTiles(*shape, *widths, stages) for stages in (2, 1)] for shape in shapes)
    space = [tiles for choices in staged for tiles in first_distinct(filter(fits, choices), 1)]
    default, *smaller = space or [BackwardTiles(16, 16, *widths, stages=1, cramped=True)]
    other_splits = [default._replace(waves=waves) for waves in (1, 6)]
    # With half the warps or one stage, a multiprocessor may have room for a second block.
    narrow = (tiles._replace(warps=4) for tiles in smaller)
    one_stage = (tiles._replace(stages=1) for tiles in space[:3])
    lighter = (
        first_distinct(filter(partial(_spares_registers, problem), variants), 2) for variants in (narrow, one_stage)
    )
    return first_distinct([default, *smaller[:1], *other_splits, *chain(*lighter), *smaller[1:2]])
