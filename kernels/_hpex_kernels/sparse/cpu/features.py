"""Moving features of equal width within each sample, and the gradient of that. The host has checked the picks."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, meta, u8, void_p

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import CACHE_LINE, Elements
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.sparse.cpu.copies import Copier
from _hpex_kernels.sparse.cpu.uses import adder, linker
from _hpex_kernels.sparse.maths import INDEX, ITEM, NO_USE
from _hpex_kernels.sparse.schedule import CpuSchedule, Features, Gradient

_MOST_PREFETCHED = 2048  # bytes; a wider feature is a stream by itself


@script
def _prefetch_run(start: void_p, size: i32):
    if size <= _MOST_PREFETCHED:
        at = 0
        while at < size:
            prefetch(cast(start, ~u8) + at)
            at += CACHE_LINE


def _tasks(size: Expr, tile: int) -> parallel:
    return parallel(cast(ceil_div(size, tile), i32))


def _walker(tile: int, visit: Function) -> Function:
    """`visit(position, sample, feature, column, count, *context)` gets what each feature has within the task."""
    context_types = meta.types([parameter.type for parameter in visit.params[5:]])

    @script
    def walk(task: i32, batch: i64, features: i64, width: i64, context: context_types):
        position = cast(task, i64) * tile
        task_end = smaller(position + tile, batch * features * width)
        sample, feature, column = position // width // features, position // width % features, position % width
        while position < task_end:
            count = smaller(width - column, task_end - position)
            alike = smaller(features - feature, (task_end - position) // width) if count == width else i64(1)
            for i in range(cast(alike, i32)):
                visit(position + i * width, sample, feature + i, column, cast(count, i32), *context)
            position, feature, column = position + alike * count, feature + alike, 0
            if feature == features:
                sample, feature = sample + 1, 0

    return walk


def forward(problem: Features, schedule: CpuSchedule, target: Target):
    pick, unit = INDEX[problem.permute], ITEM[problem.unit_bytes]
    copier = Copier(unit, target.lanes, schedule.streams_from)

    @script
    def move(
        position: i64,
        sample: i64,
        use: i64,
        column: i64,
        count: i32,
        permute: ~pick,
        x: ~unit,
        y: ~unit,
        width: i64,
        stride: i64,
        streams: bool,
    ):
        if schedule.ahead > 0 and streams:  # in the order of memory, so that the hardware joins in
            _prefetch_run(x + ((sample + schedule.ahead) * stride + use * width + column), count * unit.nbytes)
        copier.copy(y + position, x + (sample * stride + permute[use] * width + column), count, streams)

    walk = _walker(schedule.tile, move)

    @script
    def permute_features(
        permute: ~pick, x: ~unit, y: ~unit, batch: i64, rows: i64, picks: i64, width: i64, stride: i64
    ):
        streams = copier.should_stream(y, batch * picks * width)
        for task in _tasks(batch * picks * width, schedule.tile):
            walk(task, batch, picks, width, permute, x, y, width, stride, streams)
            copier.finish(streams)

    return [permute_features]


def backward(problem: Gradient, schedule: CpuSchedule, target: Target):
    pick, elements = INDEX[problem.permute], Elements(problem.dtype, target.lanes)
    link_uses, copier = linker(problem.permute), Copier(elements.item, target.lanes, schedule.streams_from)
    add_uses = adder(elements, target.lanes, i64, lambda width, use: use * width)

    @script
    def gather(
        position: i64,
        sample: i64,
        row: i64,
        column: i64,
        count: i32,
        grad: elements.pointer,
        result: elements.pointer,
        latest: ~i32,
        earlier: ~i32,
        width: i64,
        stride: i64,
        streams: bool,
    ):
        use, source = latest[row], grad + (sample * stride + column)
        if schedule.ahead > 0 and streams:
            _prefetch_run(source + (schedule.ahead * stride + row * width), count * elements.item.nbytes)
        if use != NO_USE and earlier[use] == NO_USE:
            copier.copy(result + position, source + use * width, count, streams)
        else:
            add_uses(result + position, source, count, use, earlier, width)

    walk = _walker(schedule.tile, gather)

    @script
    def permute_features_backward(
        permute: ~pick,
        grad: elements.pointer,
        result: elements.pointer,
        latest: ~i32,
        earlier: ~i32,
        batch: i64,
        rows: i64,
        picks: i64,
        width: i64,
        stride: i64,
        in_order: i64,
    ):
        link_uses(permute, latest, earlier, rows, picks)
        streams = copier.should_stream(result, batch * rows * width)
        for task in _tasks(batch * rows * width, schedule.tile):
            walk(task, batch, rows, width, grad, result, latest, earlier, width, stride, streams)
            copier.finish(streams)

    return [permute_features_backward]
