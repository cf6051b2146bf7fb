"""Scalar functions on the GPU."""

import math

from hidet.lang import asm, f32

from _hpex_kernels.lib.script import primitive, script

LOG2_E = math.log2(math.e)

maximum = primitive("fmax", [f32, f32], f32, "fmaxf(a, b)")
"""Ignores a NaN operand."""
precise_exp = primitive("expf", [f32], f32, "expf(a)")


@script
def exp2(x: f32) -> f32:
    """One instruction, within 2 units in the last place. Results below 2^-126 become 0."""
    result = 0.0
    asm("ex2.approx.ftz.f32 %0, %1;", outputs=[result], inputs=[x])
    return result


@script
def fast_exp(x: f32) -> f32:
    return exp2(x * LOG2_E)
