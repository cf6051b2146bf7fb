"""The names that a kernel imports. `_intrinsics.py` and its like give them their meaning inside one."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from hidet.ir import mapping


class OutsideKernel(RuntimeError):
    pass


def _only_in_kernels(name: str) -> NoReturn:
    raise OutsideKernel(f"{name}() has a meaning only inside a kernel")


def spatial(*shape: Any) -> Any:
    """Hidet's task mapping with one worker for each task of a grid. Mappings compose with `*`."""
    return mapping.row_spatial(*shape)


def repeat(*shape: Any) -> Any:
    """Hidet's task mapping with one worker, which does every task of a grid, row by row."""
    return mapping.row_repeat(*shape)


def ceil_div(count: Any, unit: Any) -> Any:
    """How many units cover `count`."""
    return -(-count // unit)


def parallel(*shape: Any, threads: int | None = None) -> Iterable[Any]:
    """A loop whose turns are independent workers: one for each index of `shape`, or each worker of a task mapping.

    They run on torch's threads on the CPU, and in blocks of `threads` threads on a GPU. Inside another parallel loop,
    they are the lanes of the CPU's vectors, or the threads of the block that each outer worker then becomes.
    A block has 256 threads by default, or 128 if its worker uses tiles.
    """
    _only_in_kernels("parallel")


def blocks(count: Any, threads: int) -> Iterable[Any]:
    """`for block, thread in blocks(count, threads)`: CUDA's own grid, for a body that only a GPU runs."""
    _only_in_kernels("blocks")


def unrolled(*shape: int) -> Iterable[Any]:
    """A loop that is written out at compile time, so that an array which it indexes can stay in registers."""
    _only_in_kernels("unrolled")


def lanes() -> int:
    """How many floats the vector `x[i : i + lanes()]` has: 8 with AVX2, 16 with AVX-512, and 1 on a GPU."""
    _only_in_kernels("lanes")


def register_tensor(dtype: Any, shape: Iterable[int], fill: Any = None) -> Any:
    """An array that belongs to one worker. Without `fill`, its elements start with no value."""
    _only_in_kernels("register_tensor")


def shared_tensor(dtype: Any, shape: Iterable[int]) -> Any:
    """An array in the shared memory of one of `blocks`. Its elements start with no value."""
    _only_in_kernels("shared_tensor")


def syncthreads() -> None:
    """Waits for every thread of the block."""
    _only_in_kernels("syncthreads")


def shuffle_xor(value: Any, distance: Any) -> Any:
    """The `value` of the thread whose number is this one's `^ distance`. All 32 threads of a warp must call it."""
    _only_in_kernels("shuffle_xor")


def argmax(terms: Iterable[Any]) -> Any:
    """`argmax(x[i, j] for j in parallel(n))` is the lowest `j` whose term is largest, or -1 for none. A NaN wins."""
    _only_in_kernels("argmax")


def argmin(terms: Iterable[Any]) -> Any:
    """As `argmax`, for the smallest term. A NaN wins here too."""
    _only_in_kernels("argmin")


def scan(terms: Iterable[Any], combine: Callable[[Any, Any], Any] = operator.add) -> Iterable[Any]:
    """`for j, total in scan(x[i, j] for j in parallel(n))` gives each `j` the total of the terms up to its own.

    `combine(earlier, later)` must be associative. A term may be a tuple of numbers.
    """
    _only_in_kernels("scan")


def atomic_add(tensor: Any, index: Any, value: Any) -> Any:
    """`tensor[index] += value` as one step, which any number of workers may take at once. Returns the old value."""
    _only_in_kernels("atomic_add")


def atomic_max(tensor: Any, index: Any, value: Any) -> Any:
    """As `atomic_add`, but it keeps the larger of the two. A NaN wins."""
    _only_in_kernels("atomic_max")


def atomic_min(tensor: Any, index: Any, value: Any) -> Any:
    """As `atomic_add`, but it keeps the smaller of the two. A NaN wins."""
    _only_in_kernels("atomic_min")


def atomic_cas(tensor: Any, index: Any, expected: Any, value: Any) -> Any:
    """Stores `value` if `tensor[index] == expected`, as one step. Returns the old value."""
    _only_in_kernels("atomic_cas")
