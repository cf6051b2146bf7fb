"""What the runtime knows of a kernel before Hidet is imported."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

Dtype = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES: dict[str, int] = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "bool": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
LARGER_THAN_CACHE = 16 << 20
"""The bytes from which a CPU kernel's output would not have stayed in the cache, and so is stored past it."""

Problem = TypeVar("Problem")
Schedule = TypeVar("Schedule")


@dataclass(frozen=True)
class Target:
    """Where a program runs. A program may depend on `kind` and `arch`; only its schedule sees the limits."""

    kind: Literal["cpu", "cuda", "emulator"]
    arch: str
    """`avx2`, `avx512` or `avx512_bf16` on the CPU, otherwise `sm_80`, `sm_90`, `sm_90a` and so on."""
    shared_bytes: int = 0
    """The most shared memory that one block can have."""

    @property
    def is_cpu(self) -> bool:
        """False for the emulator, which runs the CUDA programs."""
        return self.kind == "cpu"

    @property
    def generation(self) -> int:
        """Of a GPU: 80, 90 and so on."""
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def is_hopper(self) -> bool:
        """Whether TMA and `wgmma` may be used."""
        return self.arch == "sm_90a"

    @property
    def lanes(self) -> int:
        """How many float32 values fill one CPU vector."""
        return 8 if self.arch == "avx2" else 16

    def __str__(self) -> str:
        return f"{self.kind} {self.arch}"


@dataclass(frozen=True, eq=False)
class Kernel(Generic[Problem, Schedule]):
    """A family of programs: one for each problem, schedule and target.

    A problem holds what is fixed at compile time (dtypes, flags, widths), and a schedule holds how the work is
    shared out. Both are named tuples of plain values, and together they key the cache.

    `cpu` and `cuda` name the builders, as `module:function` inside this package. A builder takes
    `(problem, schedule, target)` and returns a list of Hidet functions, the stages, which run one after another.
    The first stage declares the program's parameters, pointers first. A launch gives them by name, and later
    stages take some of them by name.
    """

    name: str
    space: Callable[[Problem, Target], Sequence[Schedule]]
    """The schedules that fit the target, the default first."""
    cpu: str
    cuda: str

    @property
    def family(self) -> str:
        """The folder that holds the builders."""
        return self.cpu.partition(".")[0]

    def builder(self, target: Target) -> str:
        return f"{__package__}.{self.cpu if target.is_cpu else self.cuda}"


def ceil_div(count: Any, unit: Any) -> Any:
    """For Python integers and for Hidet's expressions."""
    return (count + (unit - 1)) // unit


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def panel_shape(width: int, most_vectors: int, lanes: int) -> tuple[int, int]:
    """How many equal panels cover a row on the CPU, and how many vectors wide each is."""
    panels = ceil_div(width, most_vectors * lanes)
    return panels, ceil_div(width, panels * lanes)


def access_lanes(*dtypes: str | None) -> int:
    """How many values a CUDA thread moves at once, so that its widest access has 16 bytes."""
    return 16 // max(ITEM_BYTES[dtype] for dtype in dtypes if dtype)
