"""Walking the visible span of a row, from `first` to before `end`.

Vectors keep their places in the row, as a line that gets both streamed and ordinary stores is very slow to write. So
the two that the span cuts are loaded whole, and have their hidden values replaced.
"""

from collections.abc import Sequence

from hidet.ir.expr import Expr, Var, convert, logical_and
from hidet.ir.stmt import IfStmt, SeqStmt, Stmt
from hidet.ir.tools import rewrite
from hidet.lang import f32, i32
from hidet.lang.constructs.loops import HidetLoopIterable

from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import keep_between, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.softmax.masking import Masking


class Spans:
    def __init__(self, masking: Masking, outputs: Output, lanes: int, ways: int):
        self.exist, self.lanes, self.ways = masking.has_spans, lanes, ways

        @script
        def hide(values: vec, column: i32, first: i32, end: i32, is_cut: bool, fill: f32) -> vec:
            if is_cut:
                return keep_between(values, first - column, end - column, fill)
            return values

        @script
        def clear(y: outputs.pointer, start: i32, stop: i32, streams: bool):
            if self.exist:
                for column, count in chunks(larger(stop - start, i32(0)), lanes):
                    outputs.store(y + start + column, splat(0.0), count, streams)

        self.hide, self.clear = hide, clear

    def floor(self, column: Expr) -> Expr:
        return column & -self.lanes

    def ceiling(self, column: Expr) -> Expr:
        return self.floor(column + (self.lanes - 1))

    def chunks(self, first: Expr, end: Expr, width: Expr) -> HidetLoopIterable:
        """`for way, column, count, is_cut in spans.chunks(first, end, width)`. `is_cut` is a constant."""
        return _Chunks(self, first, end, width)


class _Chunks(HidetLoopIterable):
    def __init__(self, spans: Spans, first: Expr, end: Expr, width: Expr):
        self.spans, self.first, self.end, self.width = spans, first, end, width

    def num_loop_vars(self) -> int:
        return 4

    def generate_loop_statement(self, loop_vars: Sequence[Var], body: Stmt) -> Stmt:
        spans, lanes = self.spans, self.spans.lanes
        way, column, count = Var("way", i32), Var("column", i32), Var("count", i32)

        def step(*values: Expr | int | bool) -> Stmt:
            return rewrite(body, dict(zip(loop_vars, convert(values))), clone_internal_var=True)

        def run(start: Expr | int, length: Expr) -> Stmt:
            uncut = step(way, start + column, count, False)
            return chunks(length, lanes, spans.ways).generate_loop_statement([way, column, count], uncut)

        def cut(start: Expr) -> Stmt:
            return step(0, start, smaller(self.width - start, i32(lanes)), True)

        if not spans.exist:
            return run(0, self.width)
        start, stop = spans.ceiling(self.first), spans.floor(self.end)
        return SeqStmt(
            [
                IfStmt(self.first < start, cut(start - lanes)),
                IfStmt(start < stop, run(start, stop - start)),
                IfStmt(logical_and(start <= stop, stop < self.end), cut(stop)),
            ]
        )
