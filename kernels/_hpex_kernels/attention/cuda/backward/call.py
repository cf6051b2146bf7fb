"""The backward pass's sixty parameters by name. Its functions all take them whole, and the unused ones cost nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.type import PointerType
from hidet.lang import cast, f32, i32, i64, meta

from _hpex_kernels.attention.maths import Parameters, Scales, scales_of
from _hpex_kernels.attention.problem import SCALES, Problem, Sizes
from _hpex_kernels.lib.rows import offset_at

_SCALARS = [*[i64] * (5 + 6 * 3), f32, i64, f32, *[i64] * (4 * 3), i64]
_POINTERS = 14


class Matrix(NamedTuple):
    """A tensor with the strides of its batch, head and token."""

    pointer: Expr
    strides: Sequence[Expr]

    @property
    def stride(self) -> Expr:
        return self.strides[2]

    def at(self, sequence: Expr, head: Expr, token: Expr) -> Expr:
        return self.pointer + offset_at([sequence, head, token], self.strides)


class Call(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    mask: Matrix
    out: Matrix
    spans: Matrix
    grad: Matrix
    dq: Matrix
    dk: Matrix
    dv: Matrix
    seed: Expr
    statistics: Expr
    dscores: Expr
    scratch: Expr
    sizes: Sizes
    """In 64 bits. The properties below have 32."""
    scale: Expr
    threshold: Expr
    boost: Expr
    splits: Expr
    scales: Scales

    @property
    def kv_heads(self) -> Expr:
        return cast(self.sizes.kv_heads, i32)

    @property
    def group(self) -> Expr:
        return cast(self.sizes.group, i32)

    @property
    def heads(self) -> Expr:
        return self.kv_heads * self.group

    @property
    def queries(self) -> Expr:
        return cast(self.sizes.queries, i32)

    @property
    def keys(self) -> Expr:
        return cast(self.sizes.keys, i32)

    def row(self, sequence: Expr, head: Expr, query: Expr) -> Expr:
        """The number of a query's row in `statistics` and `dscores`."""
        return cast((sequence * self.heads + head) * self.queries + query, i64)


def parameters(problem: Problem, tensor: PointerType, mask: PointerType) -> Any:
    """In the order of `problem.py`."""
    pointers = [tensor, tensor, tensor, mask, tensor, ~i32, ~i64, ~f32, tensor, tensor, tensor, tensor, ~f32, ~f32]
    scaled = Parameters(problem)
    return meta.types([*pointers, *scaled.pointers, *_SCALARS, *scaled.numbers])


def named(arguments: Sequence[Expr]) -> Call:
    remaining = iter(arguments)

    def take(count: int) -> list[Expr]:
        return [next(remaining) for _ in range(count)]

    inputs, (seed, statistics), gradients, (dscores, scratch) = take(6), take(2), take(4), take(2)
    scale_pointers = take(SCALES + 1 if len(arguments) > _POINTERS + len(_SCALARS) else 0)
    sizes, matrices = Sizes(*take(5)), [Matrix(pointer, take(3)) for pointer in inputs]
    options = take(3)
    matrices += [Matrix(pointer, take(3)) for pointer in gradients]
    splits, scales = cast(next(remaining), i32), scales_of(scale_pointers, list(remaining))
    return Call(*matrices, seed, statistics, dscores, scratch, sizes, *options, splits, scales)


def for_sweep(arguments: Sequence[Expr]) -> list[Expr]:
    """With that of the logits as `scale`, so that a sweep does not read the scales of q and k at every step."""
    call = named(arguments)
    return [call.scales.of_logits(call.scale) if argument is call.scale else argument for argument in arguments]
