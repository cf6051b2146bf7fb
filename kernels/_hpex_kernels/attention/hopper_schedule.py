"""Tile shapes for attention's forward pass on sm_90a."""

from typing import NamedTuple

from _hpex_kernels.attention.cuda_schedule import padded
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, SLOT_BARRIER_BYTES

_ITEM_BYTES = 2
_WIDEST = 256  # the most columns of one `wgmma`


def is_served(problem: Problem, target: Target) -> bool:
    """The rest is left to `mma.sync`, whose threads have time to read masks and draw random bits."""
    has_extras = problem.mask or problem.spans or problem.dropout or problem.is_scaled or problem.keeps == "scores"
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

    @property
    def rows(self) -> int:
        return self.consumers * CONSUMER_ROWS

    def consumer_bytes(self, problem: Problem) -> int:
        """A consumer's output takes the place of its queries."""
        return CONSUMER_ROWS * padded(max(problem.head, problem.value_head)) * _ITEM_BYTES

    def barrier_start(self, problem: Problem) -> int:
        step_bytes = self.keys * (padded(problem.head) + padded(problem.value_head)) * _ITEM_BYTES
        return self.query_stages * self.consumers * self.consumer_bytes(problem) + self.stages * step_bytes

    def forward_bytes(self, problem: Problem) -> int:
        return self.barrier_start(problem) + (self.query_stages + 2 * self.stages) * SLOT_BARRIER_BYTES


def _shapes(problem: Problem) -> list[HopperTiles]:
    """A thread holds half of `keys` in scores, a quarter in weights, and half of the values' width in sums.

    Narrow heads wait on the exponentials, which a third consumer keeps busy. Causal steps match the rows, so that only
    one crosses the diagonal.
    """
    width = padded(max(problem.head, problem.value_head))
    if width <= 64:
        return [HopperTiles(3, 128), HopperTiles(2, 128, 3), HopperTiles(2, 192), HopperTiles(3, 96, 3)]
    if width <= 128:
        square, long = HopperTiles(2, 128), HopperTiles(2, 160)
        return [
            *((square, long) if problem.causal else (long, square)),
            HopperTiles(2, 176, 2, 1),
            HopperTiles(2, 96, 3),
        ]
    longest = 112 if width <= 192 else 80
    return [HopperTiles(2, longest, 2, 1), HopperTiles(2, longest - 16, 2, 1), HopperTiles(2, 64)]


def forward_space(problem: Problem, target: Target) -> list[HopperTiles]:
    if not is_served(problem, target):
        return []
    default, *others = (tiles for tiles in _shapes(problem) if tiles.forward_bytes(problem) <= target.shared_bytes)
    return [default, *others, default._replace(takes_turns=False), default._replace(persistent=False, query_stages=1)]
