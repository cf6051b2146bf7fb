"""`wgmma`: a warpgroup multiplies 64 rows while its threads go on. Each warp's 16 rows of sums are a `WarpTile`.

A kernel calls `fence`, starts products, calls `commit`, and later `await_products`. From the fence to the wait nothing
else may touch their registers. The compiler does not know that, so `pin` them before the one and after the other.
"""

from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import asm, cast, i32, meta, u32, u64

from _hpex_kernels.kernel import ITEM_BYTES
from _hpex_kernels.lib.cuda.elements import PACK, PTX_TYPE
from _hpex_kernels.lib.cuda.hopper.roles import fenced
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, Index, SharedTile, shared_address
from _hpex_kernels.lib.cuda.warp_tile import DOWN_FIRST, WarpTile
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import STEP_BYTES

WARP_ROWS = 16
_SWIZZLES = {128: 1, 64: 2, 32: 3}

fence, commit = fenced("wgmma.fence.sync.aligned;"), fenced("wgmma.commit_group.sync.aligned;")
await_products = fenced("wgmma.wait_group.sync.aligned 0;")
await_earlier_products = fenced("wgmma.wait_group.sync.aligned 1;")
"""All but the group that was committed last."""


class Matrix(NamedTuple):
    """An operand in shared memory. A product sums along the tile's rows, or down its columns if it is `transposed`,
    which needs a dtype of 16 bits."""

    tile: SharedTile
    transposed: bool = False

    @property
    def dtype(self) -> str:
        return self.tile.dtype

    @property
    def steps(self) -> int:
        return (self.tile.rows if self.transposed else self.tile.width) * self.tile.item_bytes // STEP_BYTES

    def part(self, start: Index, first: Index) -> Expr:
        """The start to give for the rows from `first` on, a multiple of 8; if transposed, columns of whole panels."""
        tile = self.tile
        return start + first * (tile.rows * tile.item_bytes if self.transposed else tile.pitch)

    def descriptor(self, start: Expr, step: int) -> Expr:
        pitch, panel_bytes = self.tile.pitch, self.tile.rows * self.tile.pitch
        panel, within = divmod(step * STEP_BYTES, pitch)
        offset = step * 16 * pitch if self.transposed else panel * panel_bytes + within
        # The distances to the next panel, which only a transposed step crosses, and to the next eight rows.
        leading, stride = panel_bytes // CHUNK if self.transposed else 1, 8 * pitch // CHUNK
        low = (shared_address(start) & u32(0x3FFFF)) // u32(CHUNK) + u32(leading << 16 | offset // CHUNK)
        return cast(low, u64) | u64((_SWIZZLES[pitch] << 30 | stride) << 32)


class Held:
    """An A in registers: an earlier product, rounded by `pack(words, sums)`."""

    def __init__(self, tile: WarpTile, dtype: str):
        self.dtype, self.steps, pack_pair = dtype, tile.columns // 16, PACK[dtype]
        self.shape, self.type = [self.steps, 4], u32[self.steps, 4]

        @script
        def pack(words: self.type, sums: tile.type):
            for step, word in unrolled(*self.shape):
                r, c = word % 2, 4 * step + word // 2 * 2
                words[step, word] = pack_pair(sums[r, c], sums[r, c + 1])

        self.pack, self.pin = pack, pinner(self)


def pinner(registers: WarpTile | Held) -> Function:
    """Tells the compiler that they change here, so that it moves no use of them across."""

    @script
    def pin(values: registers.type):
        for r, c in unrolled(*registers.shape):
            asm("", output_inputs=[values[r, c]], is_volatile=True)

    return pin


def _instruction(tile: WarpTile, a: Matrix | Held, b: Matrix, adds: bool) -> str:
    types = ".".join(FORMATS[dtype].ptx_type if dtype in FORMATS else PTX_TYPE[dtype] for dtype in (a.dtype, b.dtype))
    count, a_count = tile.columns // 2, 4 if isinstance(a, Held) else 1
    sums, a_words = (", ".join(f"%{i}" for i in part) for part in (range(count), range(count, count + a_count)))
    operands = [f"{{{sums}}}", f"{{{a_words}}}" if isinstance(a, Held) else a_words, f"%{count + a_count}"]
    transposes = [] if b.dtype in FORMATS else [matrix.transposed for matrix in (a, b) if isinstance(matrix, Matrix)]
    shape = f"m64n{tile.columns}k{STEP_BYTES // ITEM_BYTES[b.dtype]}"
    flags = (str(int(flag)) for flag in (adds, 1, 1, *transposes))
    return f"wgmma.mma_async.sync.aligned.{shape}.f32.{types} {', '.join([*operands, *flags])};"


def product(tile: WarpTile, a: Matrix | Held, b: Matrix, overwrites: bool = False) -> Function:
    """`start(sums, a, b_start)` adds A B to the sums, or `overwrites` them. `a` is a start, or the held words."""
    is_held, steps = isinstance(a, Held), min(a.steps, b.steps)
    instructions = [_instruction(tile, a, b, adds=step > 0 or not overwrites) for step in range(steps)]

    def in_order(sums: Expr) -> list[Expr]:
        return [sums[r, c + i] for c in range(0, tile.lane_columns, 2) for r in range(2) for i in range(2)]

    def factors(operand: Expr, b_start: Expr, step: int) -> list[Expr]:
        left = [operand[step, word] for word in range(4)] if is_held else [a.descriptor(operand, step)]
        return [*left, b.descriptor(b_start, step)]

    @script
    def start_product(sums: tile.type, operand: a.type if is_held else i32, b_start: i32):
        for step in meta.range(steps):
            asm(
                instructions[step],
                output_inputs=in_order(sums),
                inputs=factors(operand, b_start, step),
                is_volatile=True,
            )

    return start_product


@script
def store_matrices(offset: i32, w0: u32, w1: u32, w2: u32, w3: u32):
    row: u32 = shared_address(offset)
    instruction = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
    asm(instruction, inputs=[row, w0, w1, w2, w3], is_volatile=True, memory_fence=True)


def word_stager(held: Held, target: SharedTile) -> Function:
    """`stage(start, first_row, words)` writes a warp's rounded sums to its rows of a shared tile."""

    @script
    def stage(start: i32, first_row: i32, words: held.type):
        row, chunk = DOWN_FIRST
        for step in unrolled(held.steps):
            offset = start + target.chunk_offset(first_row + row, chunk, 0, 2 * step)
            store_matrices(offset, words[step, 0], words[step, 1], words[step, 2], words[step, 3])

    return stage
