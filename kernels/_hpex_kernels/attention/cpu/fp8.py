"""FP8 tensors among the others. They become float32 as they are staged or multiplied."""

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.fp8 import NearestFp8Elements
from _hpex_kernels.lib.cpu.products import Words


class _Fp8Elements(NearestFp8Elements, Elements):
    """With the prefetching of the other dtypes."""


class _Fp8Words(Words):
    def __init__(self, dtype: str, target: Target):
        super().__init__("float32", target)
        self.elements = _Fp8Elements(dtype, target.lanes)
        self.load = self.elements.load


def words_of(problem: Problem, target: Target) -> Words:
    return (_Fp8Words if problem.is_fp8 else Words)(problem.dtype, target)
