from typing import NamedTuple

from _hpex_kernels.kernel import Kernel, Target

VALUES = 256
"""How many values a probe of a scalar instruction takes."""


class Problem(NamedTuple):
    dtype: str = "float16"
    transposed: bool = False
    b_dtype: str | None = None
    """Of an FP8 product's second operand."""


class Schedule(NamedTuple):
    shared_bytes: int


def _probe(name: str, shared_bytes: int = 0) -> Kernel[Problem, Schedule]:
    def space(problem: Problem, target: Target) -> list[Schedule]:
        return [Schedule(min(shared_bytes, target.shared_bytes))]

    builder = f"probes.cuda:{name}"  # there is no program for the CPU
    return Kernel(f"probe_{name}", space, builder, builder)


ECHO = _probe("echo", 200 << 10)
PACK, WIDEN, EXP2, RED = _probe("pack"), _probe("widen"), _probe("exp2"), _probe("red")
PACK_FP8, WIDEN_FP8 = _probe("pack_fp8"), _probe("widen_fp8")
LDMATRIX, MMA, CP_ASYNC = _probe("ldmatrix", 512), _probe("mma"), _probe("cp_async", 2048)
