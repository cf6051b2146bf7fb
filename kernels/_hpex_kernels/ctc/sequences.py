"""Reading the lengths and the labels, none of which can be trusted."""

from typing import NamedTuple

from hidet.ir.expr import Expr, if_then_else
from hidet.lang import cast, f32, i32, i64, void_p

from _hpex_kernels.ctc.maths import Scalars
from _hpex_kernels.ctc.schedule import HEADER, Call
from _hpex_kernels.lib.script import script

INVALID = -1
"""The number of labels of a sequence that has a bad length."""


class Record(NamedTuple):
    """Pointers to what scratch holds of a sequence."""

    frames: Expr
    labels: Expr
    start: Expr
    """Of its labels, in the targets."""
    likelihood: Expr


def record_of(scratch: Expr, sequence: Expr) -> Record:
    floats = scratch + cast(sequence, i64) * HEADER
    return Record(cast(floats, ~i32), cast(floats + 1, ~i32), cast(floats + 2, ~i64), cast(floats + 4, ~f32))


def _integer_at(integers: Expr, index: Expr, wide: Expr) -> Expr:
    return if_then_else(wide != 0, cast(integers, ~i64)[index], cast(cast(integers, ~i32)[index], i64))


@script
def labels_taken(target_lengths: void_p, sequence: i64, scalars: Scalars) -> i64:
    """From concatenated targets. A bad length takes more than they have, so that the sum shows it."""
    call = Call(*scalars)
    labels = _integer_at(target_lengths, sequence, call.wide_target_lengths)
    return labels if labels >= 0 and labels <= call.width else call.width + 1


@script
def locate(
    scratch: ~f32,
    sequence: i64,
    input_lengths: void_p,
    target_lengths: void_p,
    before: i64,
    total: i64,
    scalars: Scalars,
):
    """Writes a sequence's record. `before` and `total` sum `labels_taken` over the earlier sequences and over all."""
    call, record = Call(*scalars), record_of(scratch, sequence)
    frames = _integer_at(input_lengths, sequence, call.wide_input_lengths)
    labels = _integer_at(target_lengths, sequence, call.wide_target_lengths)
    fits = frames >= 0 and frames <= call.frames and labels >= 0 and labels <= call.width
    if call.concatenated != 0 and total != call.width:
        fits = False
    record.frames[0] = frames if fits else call.frames
    record.labels[0] = labels if fits else cast(INVALID, i64)
    record.start[0] = before if call.concatenated != 0 else sequence * call.target_stride


def label_at(targets: Expr, index: Expr, call: Call) -> Expr:
    return _integer_at(targets, index, call.wide_targets)


@script
def is_class(label: i64, classes: i64) -> bool:
    return label >= 0 and label < classes


def in_order(position: Expr, count: Expr, is_reversed: Expr) -> Expr:
    """Where a sweep finds its label or its frame of this number."""
    return if_then_else(is_reversed, count - 1 - position, position)
