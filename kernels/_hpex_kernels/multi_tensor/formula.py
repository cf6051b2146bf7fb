"""Turns a rule's maths into Hidet functions: one for a row's scalars, and one for its elements."""

from hidet.ir.expr import Expr, Var, convert, logical_not
from hidet.ir.tools import rewrite
from hidet.ir.type import DataType
from hidet.lang import cast, f32, i32, i64, meta, u16, u32

from _hpex_kernels.lib.cpu.vector import add, splat
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.lanewise import from_bits, maximum
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.table import pointer_to
from _hpex_kernels.multi_tensor import maths, remainder
from _hpex_kernels.multi_tensor.rules import RULES, Rule
from _hpex_kernels.multi_tensor.schedule import Problem
from _hpex_kernels.multi_tensor.table import address, field

_LR, _T = 0, 1  # the first slots


class Scalars:
    """What a rule knows of its row, each in a slot of one array: `lr`, the step `t` (from 1), its settings and cells
    by name, the list `given`, and whatever it works out `once`."""

    def __init__(self, rule: Rule, slots: Var, real: DataType):
        names = ["lr", "t", *rule.settings, *rule.cells]
        vars(self).update({name: slots[i] for i, name in enumerate(names)})
        self.given = [slots[len(names) + i] for i in range(rule.given)]
        self.first_cell, self.first_given = len(names) - len(rule.cells), len(names)
        self.derived: list[tuple[int, Expr]] = []
        self.skipped: Expr = convert(False)
        self.slot_count, self._slots, self._real = len(names) + rule.given, slots, real

    def once(self, value: Expr) -> Expr:
        self.derived.append((self.slot_count, value))
        self.slot_count += 1
        return self._slots[self.slot_count - 1]

    def skip_if(self, condition: Expr) -> None:
        """Leaves the row's memory untouched. For rules that measure nothing."""
        self.skipped = condition

    def broadcast(self, value: Expr) -> Expr:
        return value if self._real == f32 else splat(value)


def _cell(dtype: str, place: Expr) -> Expr:
    if dtype == "bfloat16":
        return from_bits(cast(cast(pointer_to(place), ~u16)[0], u32) << 16)
    return cast(pointer_to(place), ~f32)[0]


class Formula:
    """`prepare(scalars, ...)` fills a row's `scalar_count` floats. `apply(results, values, scalars)` then takes one
    `real` of each column, and gives one for each written column and each measure."""

    def __init__(self, problem: Problem, real: DataType):
        self.rule = rule = RULES[problem.rule]
        self._slots, inputs = Var("scalars", ~f32), Var("values", ~real)
        s = Scalars(rule, self._slots, real)
        values, last = [inputs[i] for i in range(len(rule.streams))], len(rule.written) - 1
        split = remainder.splitter(problem.dtypes[0], real) if rule.widens else None
        if splits := bool(rule.widens):
            values[0] = remainder.joined(problem.dtypes[0], values[0], values.pop(last))
        outputs = getattr(maths, rule.widens or problem.rule)(s, *values)
        self.result_count = len(outputs) + splits
        assert self.result_count == len(rule.written) + rule.measures
        self.scalar_count, self._skipped = s.slot_count, s.skipped
        self.combine = maximum if rule.combine == "max" else add
        self.stochastic = [dtype in FORMATS for dtype in problem.dtypes[: len(rule.written)]]
        self.Settings = meta.types([f32] * (1 + len(rule.settings)))
        """The learning rate, which a tensor may override, and then the rule's own."""

        def bound(expression: Expr, scalars: Expr, values: Expr = inputs) -> Expr:
            return rewrite(expression, {self._slots: scalars, inputs: values})

        cells = [(s.first_cell + i, len(rule.streams) + i) for i in range(len(rule.cells))]

        @script
        def prepare(
            scalars: ~f32,
            table: ~i64,
            rows: i64,
            row: i32,
            steps_done: ~i32,
            lr: ~f32,
            given: ~f32,
            given_stride: i64,
            settings: self.Settings,
        ):
            scalars[_LR], scalars[_T] = settings[0], 1.0
            if cast(lr, i64) != 0:
                scalars[_LR] = lr[0]
            if cast(steps_done, i64) != 0:
                scalars[_T] = cast(steps_done[0] + 1, f32)
            for i in meta.range(len(rule.settings)):
                scalars[_T + 1 + i] = settings[1 + i]
            for slot, column in meta.each(cells):
                scalars[slot] = _cell(problem.dtypes[column], address(column, table, rows, row))
            for i in meta.range(rule.given):
                scalars[s.first_given + i] = given[field("number", table, rows, row) * given_stride + i]
            for slot, value in meta.each(s.derived):
                scalars[slot] = bound(value, scalars)

        @script
        def apply(results: ~real, values: ~real, scalars: ~f32):
            for i, output in meta.each(enumerate(outputs)):
                results[i] = bound(output, scalars, values)
            if splits:
                split(results, results + last)

        self.prepare, self.apply = prepare, apply

    def has_work(self, scalars: Expr) -> Expr:
        return logical_not(rewrite(self._skipped, {self._slots: scalars}))
