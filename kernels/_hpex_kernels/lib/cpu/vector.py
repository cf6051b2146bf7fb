"""`vec`: a Hidet dtype for one CPU vector of float32, on which `+ - * /` work, with scalars too."""

from collections.abc import Callable

from hidet.ir.dtypes import name2dtype, promotion
from hidet.ir.dtypes.vector import VectorType
from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, i32, meta, void, void_p

from _hpex_kernels.lib.script import primitive, script


class _CpuVector(VectorType):
    """Hidet never needs its width, which `x86.h` takes from the target."""

    def __init__(self):
        super().__init__(f32, 16)
        self._name = self._short_name = "vec"

    def is_boolean(self) -> bool:
        return False


vec = name2dtype["vec"] = _CpuVector()
promotion._promotion_table.update({(vec, vec): vec, (vec, f32): vec, (f32, vec): vec})

splat = primitive("splat", [f32], vec, "a - vec{}")
first_lane = primitive("first_lane", [vec], f32, "a[0]")
maximum = primitive("maximum", [vec, vec], vec, "vmaxps(a, b)")
"""Where either operand is NaN, the result is the second."""
keep_first = primitive("keep_first", [vec, i32, f32], vec, "LANE < b ? a : c - vec{}")
"""`keep_first(values, count, fill)`: the lanes from `count` on become `fill`."""
keep_between = primitive("keep_between", [vec, i32, i32, f32], vec, "(LANE >= b) & (LANE < c) ? a : d - vec{}")
"""`keep_between(values, first, end, fill)`."""
swap_lanes = primitive("swap_lanes", [vec, i32], vec, "__builtin_shuffle(a, LANE ^ b)")
"""`swap_lanes(values, distance)`: exchanges the lanes whose numbers differ in the bit `distance`."""
pin = primitive("pin", [vec], vec, "in_register(a)")
"""Keeps a loaded value in a register, where g++ would load it again for each use."""
prefetch = primitive("prefetch", [void_p], void, "__builtin_prefetch(a)")
prefetch_far = primitive("prefetch_far", [void_p], void, "__builtin_prefetch(a, 0, 2)")
"""Only as far as the second cache."""
one_unless = primitive("one_unless", [vec, f32], vec, "a == b ? vec{} : vec{} + 1")
"""0 in the lanes that equal the scalar, and 1 in the others."""
estimate_rsqrt = primitive("estimate_rsqrt", [vec], vec, "vrsqrtps(a)", avx512="vrsqrt14ps(a)")


def add(a: Expr, b: Expr) -> Expr:
    return a + b


def reduce_lanes(combine: Callable[[Expr, Expr], Expr], lanes: int, ways: int = 1) -> Function:
    """A function that combines every lane of `ways` vectors into one float."""
    distances = [lanes >> level for level in range(1, lanes.bit_length())]

    @script
    def reduce(vectors: ~vec) -> f32:
        result = vectors[0]
        for way in meta.range(ways - 1):
            result = combine(result, vectors[way + 1])
        for distance in meta.each(distances):
            result = combine(result, swap_lanes(result, distance))
        return first_lane(result)

    return reduce


# These four move data only within each group of four lanes, which takes one instruction. So the even and the odd
# items of two vectors come out in a shuffled order, the same for any operands, which `weave_*` undoes.
_PICK = "(LANE & ~3) + (LANE & 1) * 2 + (LANE >> 1 & 1) * LANES"
_WEAVE = "(LANE & ~3) + (LANE >> 1 & 1) + (LANE & 1) * LANES"
even_items = primitive("even_items", [vec, vec], vec, f"__builtin_shuffle(a, b, {_PICK})")
odd_items = primitive("odd_items", [vec, vec], vec, f"__builtin_shuffle(a, b, {_PICK} + 1)")
weave_first = primitive("weave_first", [vec, vec], vec, f"__builtin_shuffle(a, b, {_WEAVE})")
weave_second = primitive("weave_second", [vec, vec], vec, f"__builtin_shuffle(a, b, {_WEAVE} + 2)")
