"""Each token adds its products in the order of its pairs, so the bits do not depend on the threads."""

from hidet.ir.func import Function
from hidet.lang import f32, i32, i64, register_tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.vector import first_lane, splat, vec
from _hpex_kernels.lib.script import script
from _hpex_kernels.moe.cpu.routing import NO_SLOT
from _hpex_kernels.moe.problem import Problem

SUMMED = 1024  # the columns of a result that are added up at a time


def token_summer(problem: Problem, lanes: int, weighted: bool) -> Function:
    outputs, weights, floats = (Elements(dtype, lanes) for dtype in (problem.dtype, problem.router, "float32"))

    @script
    def sum_token(y: outputs.pointer, products: ~f32, slots: ~i32, shares: weights.pointer, top_k: i64, hidden: i64):
        sums = register_tensor(vec, [SUMMED // lanes])
        for first, width in chunks(hidden, SUMMED):
            for j in range(ceil_div(width, lanes)):
                sums[j] = splat(0.0)
            for k in range(top_k):
                if slots[k] != NO_SLOT:
                    share = first_lane(weights.load(shares + k, 1)) if weighted else 1.0
                    row = products + slots[k] * hidden + first
                    for column, count in chunks(width, lanes):
                        sums[column // lanes] += floats.load(row + column, count) * share
            for column, count in chunks(width, lanes):
                outputs.store(y + first + column, sums[column // lanes], count)

    return sum_token
