"""Reading a batch of a row's chunks, with all of its loads in flight at once."""

from typing import Any

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, meta, register_tensor, u32, void_p

from _hpex_kernels.lib.cuda.elements import WORDS, Elements
from _hpex_kernels.lib.cuda.fp8 import NearestFp8Elements
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.script import script

_CHUNK_WORDS = 4  # room for the widest access. The compiler gives no registers to what is unused


class RowReader:
    """Reads the same columns of several tensors. One that is None is absent, and its values are left as they are.

    A thread waits for a load at the first use of its result, and the compiler moves no load out of a chunk's guard.
    So `fetch` only copies bits, into `packed = reader.registers()`, and `unpack` turns one chunk into floats later.
    """

    def __init__(self, tile: RowTile, *tensors: Elements | NearestFp8Elements | None):
        self._shape = [tile.slots, len(tensors), _CHUNK_WORDS]
        present = [(i, tensor, _copier(tensor, tile.lanes)) for i, tensor in enumerate(tensors) if tensor]
        Rows = meta.types([tensor.pointer if tensor else void_p for tensor in tensors])
        Values = meta.types([~f32] * len(tensors))

        def place(packed: Any, slot: Any, i: int) -> Any:
            return cast(packed + (slot * len(tensors) + i) * _CHUNK_WORDS, Rows.arg_types[i])

        @script
        def fetch(packed: ~u32, rows: Rows, start: i32, first: i32, end: i32):
            """Of the batch at `start`, the chunks that have a column from `first` to before `end`."""
            for slot, column in tile.chunks(end, start):
                if column + tile.lanes > first:
                    for i, _, copy in meta.each(present):
                        copy(place(packed, slot, i), rows[i] + column)

        @script
        def unpack(values: Values, packed: ~u32, slot: i32):
            for i, tensor, _ in meta.each(present):
                tensor.load(values[i], place(packed, slot, i))

        self.fetch, self.unpack = fetch, unpack

    def registers(self) -> Any:
        return register_tensor(u32, self._shape)


def _copier(tensor: Elements | NearestFp8Elements, lanes: int) -> Function:
    unit = tensor.item if lanes == 1 else WORDS[lanes * tensor.item.nbytes // 4]

    @script
    def copy(target: tensor.pointer, source: tensor.pointer):
        cast(target, ~unit)[0] = cast(source, ~unit)[0]

    return copy
