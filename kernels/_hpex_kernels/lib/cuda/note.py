"""Values that are the same for a whole block, kept in shared memory while its main loop needs every register."""

from itertools import accumulate

from hidet.ir.expr import Expr
from hidet.ir.type import DataType
from hidet.lang import i32, meta

from _hpex_kernels.lib.cuda.shared_tile import THREAD, Index, shared_at
from _hpex_kernels.lib.script import script


class Note:
    """`write(start, *values)` takes effect at the next barrier. List the wider `kinds` first, so that they align."""

    def __init__(self, *kinds: DataType):
        offsets = list(accumulate((kind.nbytes for kind in kinds), initial=0))
        self._fields = list(zip(offsets, kinds))

        @script
        def write(start: i32, values: meta.types(list(kinds))):
            if THREAD == 0:
                for i in meta.range(len(kinds)):
                    shared_at(start + offsets[i], kinds[i])[0] = values[i]

        self.write = write

    def at(self, start: Index) -> list[Expr]:
        """Expressions that read the values anew wherever they are used."""
        return [shared_at(start + offset, kind)[0] for offset, kind in self._fields]
