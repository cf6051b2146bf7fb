"""Scalar functions on the GPU."""

import math

from hidet.lang import asm, f32

from _hpex_kernels.lib.script import primitive, script

LOG2_E = math.log2(math.e)

maximum = primitive("fmax", [f32, f32], f32, "fmaxf(a, b)")
"""Ignores a NaN operand."""
precise_exp = primitive("expf", [f32], f32, "expf(a)")
rsqrt = primitive("rsqrtf", [f32], f32, "rsqrtf(a)")
magnitude = primitive("magnitude", [f32], f32, "fmaxf(a, -a)")
fused = primitive("fused", [f32, f32, f32], f32, "fmaf(a, b, c)")
"""`a * b + c`, rounded once."""
rounded_product = primitive("rounded_product", [f32, f32], f32, "__fmul_rn(a, b)")
"""Is never fused with a later sum."""


@script
def exp2(x: f32) -> f32:
    """One instruction, within 2 units in the last place. Results below 2^-126 become 0."""
    result = 0.0
    asm("ex2.approx.ftz.f32 %0, %1;", outputs=[result], inputs=[x])
    return result


@script
def fast_exp(x: f32) -> f32:
    return exp2(x * LOG2_E)


@script
def fast_divide(a: f32, b: f32) -> f32:
    """Within 2 units in the last place."""
    reciprocal = 0.0
    asm("rcp.approx.ftz.f32 %0, %1;", outputs=[reciprocal], inputs=[b])
    return a * reciprocal
