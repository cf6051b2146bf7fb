"""Tile shapes for attention on sm_90a."""

from typing import NamedTuple

from _hpex_kernels.attention.cuda_backward_schedule import BackwardTiles
from _hpex_kernels.attention.cuda_schedule import SPAN_BYTES, padded
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS, SLOT_BARRIER_BYTES

OUTBOX_BYTES = 4096
"""Of each warp of the backward pass: 16 rows of 64 sums, or of 128 rounded ones."""
WORK_SLOTS, WORK_BYTES = 2, 48
"""Of the pipe in which a block's dealer tells the other warps their work."""
_ITEM_BYTES = 2
_SWIZZLE_BYTES = 1024  # a tile starts at a multiple of this
_WIDEST = 256  # the most columns of one `wgmma`
_SPAN_SHIFTS = 5  # each begins with empty pipes, and a sixth would even out no more


def is_served(problem: Problem, target: Target) -> bool:
    """The rest is left to `mma.sync`, whose threads have time to read masks and draw random bits."""
    has_extras = problem.mask or problem.dropout or problem.is_scaled or problem.capped or problem.keeps == "scores"
    fits = problem.aligned and max(problem.head, problem.value_head) <= _WIDEST
    return target.is_hopper and problem.dtype in ("float16", "bfloat16") and fits and not has_extras


class HopperTiles(NamedTuple):
    consumers: int
    """Warpgroups, each with 64 queries."""
    keys: int
    """In one step."""
    stages: int = 2
    """Tiles of keys, and of values, in shared memory at once."""
    query_stages: int = 2
    """With two, a block's next queries arrive while it works on these."""
    takes_turns: bool = True
    """Whether barriers stagger the consumers, so that one's softmax meets another's products."""
    persistent: bool = True
    """Whether a block for each multiprocessor goes through many tiles. If not, the GPU deals them out one by one."""
    shifts: int = 1
    """How many persistent blocks follow each other on a multiprocessor. More even out tiles of unknown length."""

    @property
    def rows(self) -> int:
        return self.consumers * CONSUMER_ROWS

    def consumer_bytes(self, problem: Problem) -> int:
        """A consumer's output takes the place of its queries."""
        return CONSUMER_ROWS * padded(max(problem.head, problem.value_head)) * _ITEM_BYTES

    def work_bytes(self, problem: Problem) -> int:
        return WORK_BYTES + self.rows * SPAN_BYTES * problem.spans

    def barrier_start(self, problem: Problem) -> int:
        step_bytes = self.keys * (padded(problem.head) + padded(problem.value_head)) * _ITEM_BYTES
        query_bytes = self.consumers * self.consumer_bytes(problem)
        return self.query_stages * query_bytes + self.stages * step_bytes + WORK_SLOTS * self.work_bytes(problem)

    def forward_bytes(self, problem: Problem) -> int:
        slots = self.query_stages + 2 * self.stages + WORK_SLOTS + problem.spans
        return self.barrier_start(problem) + slots * SLOT_BARRIER_BYTES


def _shapes(problem: Problem) -> list[HopperTiles]:
    """A thread holds half of `keys` in scores, a quarter in weights, and half of the values' width in sums.

    Narrow heads wait on the exponentials, which a third consumer keeps busy. Causal steps match the rows, so that only
    one crosses the diagonal, and spans are causal more often than not.
    """
    width = padded(max(problem.head, problem.value_head))
    if width <= 64:
        return [HopperTiles(3, 128), HopperTiles(2, 128, 3), HopperTiles(2, 192), HopperTiles(3, 96, 3)]
    if width <= 128:
        square, long = HopperTiles(2, 128), HopperTiles(2, 160)
        return [
            *((square, long) if problem.causal or problem.spans else (long, square)),
            HopperTiles(2, 176, 2, 1),
            HopperTiles(2, 96, 3),
        ]
    longest = 112 if width <= 192 else 80
    return [HopperTiles(2, longest, 2, 1), HopperTiles(2, longest - 16, 2, 1), HopperTiles(2, 64)]


def forward_space(problem: Problem, target: Target) -> list[HopperTiles]:
    if not is_served(problem, target) or problem.sinks:
        return []
    shapes = [tiles for tiles in _shapes(problem) if tiles.forward_bytes(problem) <= target.shared_bytes]
    space = [*(tiles._replace(shifts=_SPAN_SHIFTS) for tiles in shapes), shapes[0]] if problem.spans else shapes
    return [*space, space[0]._replace(takes_turns=False), shapes[0]._replace(persistent=False, query_stages=1)]


class HopperSweep(NamedTuple):
    """The backward pass's key sweep. Two consumers keep 64 keys each, and each finds 64 x 64 sums of a step's dQ."""

    width: int
    """Of every shared tile of channels, 64 or 128. Wider heads' dK and dV would not fit a consumer's registers."""
    persistent: bool
    waves: int = 3
    """As in `BackwardTiles`."""

    @property
    def tiles(self) -> BackwardTiles:
        keys, warps = 2 * CONSUMER_ROWS, 2 * CONSUMER_WARPS
        rows = keys * CONSUMER_ROWS // self.width
        return BackwardTiles(rows, keys, self.width, self.width, stages=2, warps=warps, waves=self.waves)

    def splits(self, sizes: Sizes, processors: int) -> int:
        return self.tiles.splits(sizes, processors)

    def scratch_floats(self, problem: Problem, sizes: Sizes, splits: int) -> int:
        return self.tiles.scratch_floats(problem, sizes, splits)

    def side_bytes(self, problem: Problem) -> int:
        return ceil_div(self.tiles.query_bytes(problem), _SWIZZLE_BYTES) * _SWIZZLE_BYTES

    def barrier_start(self, problem: Problem) -> int:
        sides = self.tiles.key_bytes(problem) + self.tiles.stages * self.side_bytes(problem)
        return sides + 2 * self.tiles.score_bytes(problem) + self.tiles.warps * OUTBOX_BYTES + WORK_SLOTS * WORK_BYTES

    def shared_bytes(self, problem: Problem) -> int:
        return self.barrier_start(problem) + (1 + self.tiles.stages + WORK_SLOTS) * SLOT_BARRIER_BYTES


def backward_space(problem: Problem, target: Target) -> list[HopperSweep]:
    """Spans make tiles of any length, which the GPU evens out best by dealing them itself."""
    channels = max(problem.head, problem.value_head)
    if not is_served(problem, target) or problem.deterministic or channels > 128:
        return []
    default = HopperSweep(64 if channels <= 64 else 128, persistent=not problem.spans)
    return [default, default._replace(persistent=problem.spans), *(default._replace(waves=waves) for waves in (1, 6))]
