from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype, Kernel, Target, access_lanes, panel_shape

Integer = Literal["int32", "int64"]

PRUNED = -1
"""The index of a row that was removed from its table, and adds nothing."""
KEY_SHIFT = 33
"""An entry holds its row's number among those of all tables, above so many bits of a place in the output."""
TILES_IN_LARGE_TILE = 128
CUDA_DIGIT_BITS = 8
_MOST_VECTORS = 16


class Record(NamedTuple):
    """What the kernels know of a table. They get an int64 matrix with one of these in each row."""

    start: int
    rows: int
    width: int
    column: int
    """Where its sums start in a row of the output."""
    first_row: int
    """How many rows lie before it in memory."""
    single: int
    """If each of its bags is one index, whatever the offsets say: how many such tables precede it. Otherwise -1."""
    panel: int


def panel_for(width: int, target: Target) -> int:
    """How many columns the CPU sums in its registers at once."""
    if not target.is_cpu:
        return 0
    return width if width < target.lanes else panel_shape(width, _MOST_VECTORS, target.lanes)[1] * target.lanes


class BagProblem(NamedTuple):
    indices: Integer
    offsets: Integer
    weighted: bool
    mean: bool


class PoolProblem(NamedTuple):
    bags: BagProblem
    source: Dtype
    target: Dtype
    backward: bool
    panels: tuple[int, ...]
    """For the CPU: those that any table has."""
    alignment: int
    """For CUDA: every row starts and ends at a multiple of so many elements, up to 8."""


class CpuPool(NamedTuple):
    ahead: int
    """How many indices ahead a row is prefetched, or 0 for not at all."""
    streams_from: int | None = None
    """The size in bytes from which the output is stored past the cache, or None for never."""
    span: int = 2048
    """How many segments and indices, together, make a task."""
    tile: int = 1024
    """A long segment is summed in tiles of so many indices, which any worker may take."""


class CudaPool(NamedTuple):
    threads: int
    lanes: int
    """How many neighbouring columns a thread sums."""
    depth: int
    """How many rows it has in flight."""
    tile: int = 64


def _pool_space(problem: PoolProblem, target: Target) -> list[CpuPool | CudaPool]:
    if target.is_cpu:
        # The output is about to be read, whereas a large gradient will have left the cache by then.
        usual, other = (16 << 20, None) if problem.backward else (None, 0)
        distances = [CpuPool(ahead, usual) for ahead in ((32, 16, 64, 0) if problem.backward else (64, 32, 16, 0))]
        return [*distances, CpuPool(32, other), CpuPool(16, other), CpuPool(32, usual, span=512)]
    most = problem.alignment
    lanes = min(most, access_lanes(problem.source))
    shapes = (256, lanes, 4), (128, lanes, 4), (256, lanes, 2), (128, lanes, 8), (256, most, 2), (128, most, 4)
    return [*dict.fromkeys(CudaPool(*shape) for shape in shapes), CudaPool(256, lanes, 4, tile=32)]


class Walk(NamedTuple):
    span: int
    """How many neighbouring indices a CPU task or a warp takes, after one search for their bags."""


def _walk_space(problem: object, target: Target) -> list[Walk]:
    return [Walk(span) for span in ((2048, 512, 1024, 8192) if target.is_cpu else (128, 32, 64, 256))]


class ProductProblem(NamedTuple):
    bags: BagProblem
    table: Dtype
    grad: Dtype
    alignment: int


class SortProblem(NamedTuple):
    scaled: bool
    """Whether a float travels with each entry."""


class CpuSort(NamedTuple):
    bits: int
    """The most in a digit."""


class CudaSort(NamedTuple):
    items: int
    """How many entries a thread ranks at once."""
    blocks: int
    """The most for each multiprocessor."""

    @property
    def tile(self) -> int:
        return self.items << CUDA_DIGIT_BITS


def _sort_space(problem: SortProblem, target: Target) -> list[CpuSort | CudaSort]:
    if target.is_cpu:
        return [CpuSort(bits) for bits in (11, 8, 6, 13)]
    return [CudaSort(items, blocks) for items, blocks in ((8, 4), (4, 4), (12, 4), (8, 8), (12, 2))]


POOL = Kernel("embedding", _pool_space, "embedding.cpu.pool:pool", "embedding.cuda.pool:pool")
ENTRIES = Kernel("embedding_entries", _walk_space, "embedding.cpu.walk:entries", "embedding.cuda.walk:entries")
PRODUCTS = Kernel("embedding_products", _walk_space, "embedding.cpu.walk:products", "embedding.cuda.walk:products")
SORT = Kernel("embedding_sort", _sort_space, "embedding.cpu.sort:sort_by_digit", "embedding.cuda.sort:sort_by_digit")
