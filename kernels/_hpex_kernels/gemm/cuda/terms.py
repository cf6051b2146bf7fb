"""The terms of the epilogue: two scales, the bias and the addend."""

from hidet.lang import f32, i32, register_tensor

from _hpex_kernels.gemm.parameters import Layout
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script, unrolled


class Term:
    """`apply(values, matrix, row, column, layout)` multiplies by a term of the epilogue or adds it, if it is there."""

    def __init__(self, dtype: Dtype | None, lanes: int, multiplies: bool):
        several, single = Elements(dtype or "float32", lanes), Elements(dtype or "float32", 1)
        self.pointer, is_there = several.pointer, dtype is not None

        @script
        def apply(values: ~f32, matrix: self.pointer, row: i32, column: i32, layout: Layout):
            if is_there:
                terms = register_tensor(f32, [lanes])
                if layout[1] == 0:
                    single.load(terms, matrix + row * layout[0])
                    for i in unrolled(lanes):
                        terms[i] = terms[0]
                else:
                    several.load(terms, matrix + row * layout[0] + column)
                for i in unrolled(lanes):
                    values[i] = values[i] * terms[i] if multiplies else values[i] + terms[i]

        self.apply = apply


def terms_of(problem: Problem, lanes: int) -> list[Term]:
    """In the order in which they apply."""
    scales = [Term(dtype, lanes, multiplies=True) for dtype in (problem.a_scale, problem.b_scale)]
    return scales + [Term(dtype, lanes, multiplies=False) for dtype in (problem.bias, problem.addend)]
