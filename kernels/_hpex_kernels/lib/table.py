"""A parameter that holds many integers and addresses, for kernels that work on a list of tensors."""

from hidet.ir.type import PointerType
from hidet.lang import i64, void_p

from _hpex_kernels.lib.script import primitive


class Table(PointerType):
    """The type of a program's first parameter, which reads as `~i64`.

    CUDA takes all `words` by value, so nothing is uploaded and a captured graph keeps them. The CPU takes any number.
    """

    def __init__(self, words: int):
        super().__init__(i64)
        self.words = words


pointer_to = primitive("pointer_to", [i64], void_p, "(void *)a", sm_="__cvta_global_to_generic(a)")
"""An address from a table. Told that it is global, CUDA need not look up its memory space at each access."""
