"""What a masked softmax knows of each row: a scale, a row of the mask, and the span of columns that is visible."""

import math
from collections.abc import Sequence
from typing import Any

from hidet.ir.expr import Cast, Expr
from hidet.ir.type import PointerType
from hidet.lang import cast, f32, i32, i64, meta, u64

from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import Named, larger, script, smaller
from _hpex_kernels.softmax.schedule import AnyProblem, MaskedProblem, Problem, ScaledProblem, mask_dtype

_BOUNDS_LAYOUT = [i64, *Rows.arg_types]  # the size of an item, which is 0 where there is no tensor, and its rows


def _null(kind: PointerType) -> Expr:
    return Cast(u64(0), kind)


@script
def _bound(row: i32, highest: i32, otherwise: i32, bounds: ~i32, item_bytes: i64, layout: Rows) -> i32:
    """Clamped, so that no value leads outside the row."""
    if item_bytes == 0:
        return otherwise
    offset = row_offset(row, *layout)
    value = cast(bounds, ~i64)[offset] if item_bytes == 8 else cast(bounds[offset], i64)
    return cast(smaller(larger(value, i64(0)), cast(highest, i64)), i32)


@script
def keep_statistics(statistics: ~f32, share: f32, top: f32):
    """They are asked for at run time, so that the probabilities come from the same program either way."""
    if cast(statistics, u64) != 0:
        statistics[0], statistics[1] = share, top


@script
def _scaled(number: f32, scale: ~f32) -> f32:
    if cast(scale, u64) != 0:
        return number * scale[0]
    return number


class Masking:
    """A stage takes `tensors: masking.Tensors` and `scalars: masking.Scalars`, and passes them on to ask about a row.

    For the plain problem both lists are empty and the answers are constants, so its program has no trace of them.
    """

    def __init__(self, problem: AnyProblem, mask_pointer: PointerType = ~f32):
        self.is_on, self.has_mask = not isinstance(problem, Problem), mask_dtype(problem) is not None
        self.has_spans = isinstance(problem, MaskedProblem) and problem.spans
        self.is_scaled = isinstance(problem, ScaledProblem)
        tensors = {"starts": ~i32, "ends": ~i32, "mask": mask_pointer, "statistics": ~f32}
        scalars = {
            "scale": f32,
            "queries": i64,  # the height of a causal matrix, or else 0
            "starts_layout": _BOUNDS_LAYOUT,
            "ends_layout": _BOUNDS_LAYOUT,
            "mask_rows": Rows.arg_types,
        }
        if self.is_scaled:
            tensors, scalars = tensors | {"logit_scales": [~f32] * 2, "gain_scale": ~f32}, scalars | {"gain": f32}
        self.Tensors, self.Scalars = (Named(**tensors), Named(**scalars)) if self.is_on else (Named(), Named())

        def named(tensors: Sequence[Expr], scalars: Sequence[Expr]) -> dict[str, Any]:
            return self.Tensors.by_name(tensors) | self.Scalars.by_name(scalars)

        self.lowest_maximum = f32.min_value if self.is_on else -math.inf
        """Where a row's maximum starts. From a finite one, a row of nothing but -inf gets weights of 0, not NaN."""

        @script
        def end(row: i32, width: i32, tensors: self.Tensors, scalars: self.Scalars) -> i32:
            """The column after the last visible one."""
            if self.has_spans:
                given = named(tensors, scalars)
                queries = cast(given["queries"], i32)
                limit = width if queries == 0 else smaller(row % queries + 1, width)
                return _bound(row, limit, limit, given["ends"], *given["ends_layout"])
            return width

        @script
        def first(row: i32, end: i32, tensors: self.Tensors, scalars: self.Scalars) -> i32:
            if self.has_spans:
                given = named(tensors, scalars)
                return _bound(row, end, 0, given["starts"], *given["starts_layout"])
            return 0

        @script
        def mask(row: i32, tensors: self.Tensors, scalars: self.Scalars) -> mask_pointer:
            if self.has_mask:
                given = named(tensors, scalars)
                return given["mask"] + row_offset(row, *given["mask_rows"])
            return _null(mask_pointer)

        @script
        def statistics(row: i32, tensors: self.Tensors, scalars: self.Scalars) -> ~f32:
            """Null unless they are wanted."""
            if self.is_on:
                pairs = named(tensors, scalars)["statistics"]
                if cast(pairs, u64) != 0:
                    return pairs + 2 * cast(row, i64)
            return _null(~f32)

        @script
        def reciprocal(total: f32) -> f32:
            """Of a row's sum of weights. A masked row in which nothing counts gets zeros."""
            if self.is_on:
                return 0.0 if total == 0.0 else 1.0 / total
            return 1.0 / total

        @script
        def scale(tensors: self.Tensors, scalars: self.Scalars) -> f32:
            if self.is_on:
                given = named(tensors, scalars)
                product = given["scale"]
                for factor in meta.each(given.get("logit_scales", [])):
                    product = _scaled(product, factor)
                return product
            return 1.0

        @script
        def gain(tensors: self.Tensors, scalars: self.Scalars) -> f32:
            """What a scaled problem's probabilities are multiplied by."""
            if self.is_scaled:
                given = named(tensors, scalars)
                return _scaled(given["gain"], given["gain_scale"])
            return 1.0

        self.end, self.first, self.mask, self.statistics, self.reciprocal = end, first, mask, statistics, reciprocal
        self.scale, self.gain = scale, gain
