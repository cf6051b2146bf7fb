from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Kernel, Target

GROUP = 8
"""The neighbours in a row that share one counter of Philox, and on CUDA one thread."""
ROW_ALIGNMENT = 16
"""The rows of a transposed copy are padded with zeros to a multiple of this."""

ScaleKind = Literal["one", "rows", "columns"]
"""One scale for the tensor, one for each row, or a row of scales for each row."""


class Range(NamedTuple):
    """Where a fitted cast wants an amax, once it is scaled."""

    target: float
    """The best scale is the largest power of two that keeps it within this, less the margin."""
    most: float
    """Up to here, saturating errs no more than rounding does."""
    slack: float
    """How many times smaller than the best a scale may be, before too many values are subnormal."""


RANGES = {"float8_e4m3fn": Range(240.0, 448 * (1 + 2**-4), 8.0), "float8_e5m2": Range(57344.0, 57344 * 1.125, 1024.0)}
UNMEASURED = 1.0
"""The scale that a layer starts with. It never fits, unless it is the best."""
LARGEST_EXPONENT = 126
"""Of a fitted scale, so that it and its inverse are both normal numbers."""


class Copy(NamedTuple):
    """`input * scale` in one dtype. Only an 8-bit copy can be stochastic or transposed."""

    dtype: str
    scale: ScaleKind
    stochastic: bool
    plain: bool
    transposed: bool

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("float8")


class Problem(NamedTuple):
    input: str
    copies: tuple[Copy, ...]
    amax: bool
    aligned: bool
    """Whether every row is made of whole groups, which can be moved as vectors."""

    @property
    def transposes(self) -> bool:
        return any(copy.transposed for copy in self.copies)

    @property
    def is_stochastic(self) -> bool:
        return any(copy.stochastic for copy in self.copies)

    def is_in_bfloat16(self, copy: Copy) -> bool:
        """Whether the scale and the product are rounded to bfloat16, as Gaudi rounds them."""
        return "bfloat16" in (self.input, copy.dtype)


class CudaRuns(NamedTuple):
    threads: int
    groups: int
    """How many groups each thread has in flight."""


class CudaTiles(NamedTuple):
    """For transposing. A thread takes a group from each of four rows, as many times as it takes."""

    threads: int
    columns: int


class CpuTiles(NamedTuple):
    rows: int
    columns: int


Schedule = CudaRuns | CudaTiles | CpuTiles


def _space(problem: Problem, target: Target) -> list[Schedule]:
    if target.is_cpu and problem.transposes:
        return [CpuTiles(*shape) for shape in ((64, 512), (64, 256), (128, 256), (128, 512), (64, 1024), (256, 256))]
    if target.is_cpu:
        return [CpuTiles(1, columns) for columns in (8192, 1024, 2048, 32768)]
    if problem.transposes:
        return [CudaTiles(*shape) for shape in ((256, 64), (256, 128), (128, 64), (512, 128))]
    return [CudaRuns(*shape) for shape in ((256, 4), (128, 4), (256, 2), (128, 2), (512, 2), (256, 1))]


CAST = Kernel("fp8_cast", _space, "fp8_cast.cpu.cast:cast_kernel", "fp8_cast.cuda.cast:cast_kernel")
FITTED_CAST = Kernel("fp8_fitted_cast", _space, "fp8_cast.cpu.fitted:cast_kernel", "fp8_cast.cuda.fitted:cast_kernel")
"""For plain 8-bit copies with one scale each. It measures as it casts, and casts again if a scale did not fit."""
