"""The backward pass's sixty parameters by name. Its functions all take them whole, and the unused ones cost nothing."""

from collections.abc import Sequence
from itertools import product, starmap
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.type import PointerType
from hidet.lang import cast, f32, i32, i64

from _hpex_kernels.attention.maths import Scales, scales_of
from _hpex_kernels.attention.problem import SCALES, Problem, Sizes
from _hpex_kernels.lib.rows import offset_at
from _hpex_kernels.lib.script import Named

_INPUTS, _GRADIENTS = ("q", "k", "v", "mask", "out", "spans"), ("grad", "dq", "dk", "dv")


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
    cap: Sequence[Expr]
    """The soft cap, if there is one."""
    sinks: Expr | None
    dsinks: Expr | None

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


def _parameters(
    is_scaled: bool, capped: bool, sinks: bool, tensor: PointerType = ~f32, mask: PointerType = ~f32
) -> Named:
    return Named(
        **dict.fromkeys(_INPUTS, tensor) | {"mask": mask, "spans": ~i32},
        seed=~i64,
        statistics=~f32,
        **dict.fromkeys(_GRADIENTS, tensor),
        dscores=~f32,
        scratch=~f32,
        **dict.fromkeys(("sinks", "dsinks") * sinks, ~f32),
        scale_pointers=[~f32] * (SCALES + 1) * is_scaled,
        **dict.fromkeys(Sizes._fields, i64),
        **{_strides_of(name): [i64] * 3 for name in _INPUTS},
        scale=f32,
        threshold=i64,
        boost=f32,
        **{_strides_of(name): [i64] * 3 for name in _GRADIENTS},
        splits=i64,
        **dict.fromkeys(("softcap",) * capped, f32),
        scale_numbers=[f32] * SCALES * is_scaled,
    )


def _strides_of(name: str) -> str:
    return "span_strides" if name == "spans" else f"{name}_strides"


_BY_COUNT = {len(form.names): form for form in starmap(_parameters, product((False, True), repeat=3))}
"""Each combination has its own number of parameters."""


def parameters(problem: Problem, tensor: PointerType, mask: PointerType) -> Named:
    return _parameters(problem.is_scaled, problem.capped, problem.sinks, tensor, mask)


def named(arguments: Sequence[Expr]) -> Call:
    given = {"sinks": None, "dsinks": None} | _BY_COUNT[len(arguments)].by_name(arguments)
    given |= {name: Matrix(given[name], given[_strides_of(name)]) for name in (*_INPUTS, *_GRADIENTS)}
    given["sizes"], given["splits"] = Sizes(*(given[name] for name in Sizes._fields)), cast(given["splits"], i32)
    given["scales"] = scales_of(given["scale_pointers"], given["scale_numbers"])
    given["cap"] = [given["softcap"]] if "softcap" in given else []
    return Call(*(given[name] for name in Call._fields))


def for_sweep(arguments: Sequence[Expr]) -> list[Expr]:
    """With that of the logits as `scale`, so that a sweep does not read the scales of q and k at every step."""
    call = named(arguments)
    return [call.scales.of_logits(call.scale) if argument is call.scale else argument for argument in arguments]
