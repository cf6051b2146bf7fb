"""A soft cap on a warp's scores."""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.softcap import hyperbolic_tangent
from _hpex_kernels.lib.cuda.maths import fast_divide, fast_exp
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.script import script


def tangent(problem: Problem) -> Function:
    return hyperbolic_tangent(problem, f32, fast_exp, fast_divide)


def capper(problem: Problem, scores: WarpTile) -> Function:
    """Turns products into tangents."""
    tanh = tangent(problem)

    @script
    def cap(tile: scores.type, scale: f32, softcap: f32):
        ratio = fast_divide(scale, softcap)
        for r, c in scores.registers():
            tile[r, c] = tanh(tile[r, c] * ratio)

    return cap


def factor_of(scale: Expr, cap: Sequence[Expr]) -> Expr:
    """What makes logits of a tile: the cap if it holds tangents, and the scale if it holds products."""
    return cap[0] if cap else scale
