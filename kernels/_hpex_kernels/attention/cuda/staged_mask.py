"""The forward kernel's mask, whose tiles travel to shared memory with the values', while the scores are multiplied.

A row of a mask may start at any address, and `cp.async` moves aligned chunks. So each row is copied from the start of
its first chunk, which no allocation can begin after, and lies in shared memory with the same skew. No byte past its
last key is read. A mask that all the rows share is copied once.
"""

import math

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import asm, cast, f32, i32, i64, meta, register_tensor, spatial, u32, void_p
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.masks import applier, pointer_to_mask
from _hpex_kernels.attention.cuda_schedule import MASK_NOTE_BYTES, Tiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES
from _hpex_kernels.lib.cuda.note import Note
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, THREAD, Index, shared_address, shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, WarpTile
from _hpex_kernels.lib.script import larger, script, smaller, unrolled

_NOTE = Note(i64, i64, i32)
"""The address of the block's first row at its first key, the bytes from row to row, and how many rows differ."""
_LINE_CHUNKS = 8  # cover each bank once


@script
def _copy_bytes(offset: i32, source: i64, count: i32):
    """Up to a chunk of them, with zeros behind."""
    target: u32 = shared_address(offset)
    instruction = "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
    asm(instruction, inputs=[target, cast(source, void_p), count], is_volatile=True, memory_fence=True)


def _skew(address: Expr) -> Expr:
    return cast(address, i32) & (CHUNK - 1)


class StagedMask:
    """As `Mask`. The kernel calls `note` before the sweep, which then holds nothing of the mask in registers."""

    Arguments, Place = meta.types([]), meta.types([i32])

    def __init__(self, problem: Problem, tiles: Tiles, scores: WarpTile, warp_row: Index):
        self.pointer, self._problem, self._tiles = pointer_to_mask(problem), problem, tiles
        self._item_bytes, self._pitch = ITEM_BYTES[problem.mask or "bool"], tiles.mask_pitch(problem)
        start = tiles.sweep_bytes(problem) + tiles.mask_bytes(problem) - MASK_NOTE_BYTES
        self._address, self._row_bytes, self._rows = _NOTE.at(start)

        @script
        def note(first: self.pointer, rows: i32, stride: i64):
            distinct = 1 if stride == 0 else smaller(rows, tiles.rows)
            _NOTE.write(start, cast(first, i64), stride * self._item_bytes, distinct)
            syncthreads()

        self.note, self.fetch, self.apply = note, self._fetcher(), self._applier(scores, warp_row)

    def place(self, step: Expr, key: Expr) -> list[Expr]:
        return [self._start(step)]

    def _start(self, step: Expr) -> Expr:
        tiles = self._tiles
        return tiles.sweep_bytes(self._problem) + step % tiles.stages * (tiles.rows * self._pitch)

    def _first_chunk(self, across: int) -> tuple[Expr, Expr]:
        """A thread's row and chunk. Eight neighbours take rows that lie so far `apart` that they cover every bank."""
        together, apart = max(_LINE_CHUNKS // across, 1), across // math.gcd(across, self._pitch // CHUNK)
        groups = self._tiles.threads // across // together
        if together == 1:
            return spatial(groups, across).map(THREAD)
        outer, within, member, chunk = spatial(groups // apart, apart, together, across).map(THREAD)
        return (outer * together + member) * apart + within, chunk

    def _fetcher(self) -> Function:
        tiles, item_bytes, pitch = self._tiles, self._item_bytes, self._pitch
        step_bytes = tiles.keys * item_bytes
        down = tiles.threads // (step_bytes // CHUNK)
        assert down * item_bytes % CHUNK == 0, "a thread's rows must share their skew"
        assert tiles.rows <= tiles.threads, "each row needs a thread for its overhang"
        row, chunk = self._first_chunk(step_bytes // CHUNK)

        @script
        def copy_rows(start: i32, first: i64, wanted_bytes: i32):
            source, target = first + row * self._row_bytes, start + row * pitch + chunk * CHUNK
            count = smaller(larger(_skew(source) + wanted_bytes - chunk * CHUNK, 0), CHUNK)
            source += chunk * CHUNK - _skew(source)
            end, stride = start + self._rows * pitch, down * self._row_bytes
            while target < end:  # unrolled, it would spill
                _copy_bytes(target, source, count)
                target += down * pitch
                source += stride

        @script
        def copy_overhangs(start: i32, first: i64, wanted_bytes: i32):
            """A skewed row reaches into one more chunk."""
            end = first + THREAD * self._row_bytes + step_bytes
            count = _skew(end) + wanted_bytes - step_bytes
            if self._rows > THREAD and count > 0:
                _copy_bytes(start + THREAD * pitch + step_bytes, end - _skew(end), count)

        @script
        def fetch(step: i32, keys: i32):
            """Starts the copies of a step's tile, if there is such a step."""
            wanted = smaller(keys - step * tiles.keys, tiles.keys)
            if wanted > 0:
                first = self._address + cast(step, i64) * step_bytes
                copy_rows(self._start(step), first, wanted * item_bytes)
                copy_overhangs(self._start(step), first, wanted * item_bytes)

        return fetch

    def _applier(self, scores: WarpTile, warp_row: Index) -> Function:
        item_bytes, item = self._item_bytes, self.pointer.base_type
        apply_one, apply_two = (applier(self._problem, lanes) for lanes in (1, 2))

        @script
        def apply(tile: scores.type, scale: f32, keys: i32, start: i32):
            """Columns past the last key hold anything, and are hidden afterwards."""
            first, row_bytes = _skew(self._address), _skew(self._row_bytes)
            mine = register_tensor(i32, [scores.lane_rows])
            for r in unrolled(scores.lane_rows):  # rows past the last read its mask again
                row = smaller(warp_row + scores.row(r), self._rows - 1)
                mine[r] = start + row * self._pitch + _skew(first + row * row_bytes) + LANE_COLUMN * item_bytes
            if (first | row_bytes) & item_bytes == 0:  # one load can take each even key together with the next
                for pair, r in unrolled(scores.lane_columns // 2, scores.lane_rows):
                    apply_two(~tile[r, 2 * pair], scale, shared_at(mine[r] + 8 * pair * item_bytes, item))
            else:
                for c, r in unrolled(scores.lane_columns, scores.lane_rows):
                    apply_one(~tile[r, c], scale, shared_at(mine[r] + scores.past_first_column(c) * item_bytes, item))

        return apply
