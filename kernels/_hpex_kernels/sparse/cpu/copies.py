"""Copying runs of items, from a few to millions."""

from hidet.ir.type import DataType
from hidet.lang import cast, f32, i32, i64, u64

from _hpex_kernels.lib.cpu.elements import CACHE_LINE
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.streaming import Output, stream_words
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.cpu.words import load_words, store_words
from _hpex_kernels.lib.script import script
from _hpex_kernels.sparse.cpu.items import BURST

_LEAST_STREAMED_LINES = 4  # the lines at the two ends may be shared, and so go through the cache


class Copier:
    """`copy(target, source, count, streams)`, where `streams` comes from `should_stream` as for an `Output`.

    `copy_segment(target, source, count, room, streams)` may copy more than `count` items, up to `room`, so that short
    segments all take the same branches. The next segment overwrites the excess.
    """

    def __init__(self, item: DataType, lanes: int, streams_from: int | None):
        output, width, line = (
            Output("float32", lanes, streams_from),
            4 * lanes // item.nbytes,
            CACHE_LINE // item.nbytes,
        )
        burst, least_streamed = max(BURST, width), _LEAST_STREAMED_LINES * line

        @script
        def should_stream(start: ~item, count: i64) -> bool:
            return output.should_stream(cast(start, ~f32), count * item.nbytes // 4)

        @script
        def copy_line(target: ~item, source: ~item):
            for vector in in_registers(line // width):
                store_words(target + vector * width, load_words(source + vector * width))

        @script
        def copy_through_cache(target: ~item, source: ~item, count: i32):
            """The last line or vector overlaps the one before it."""
            if count >= line:
                at = i64(0)
                while at < count - line:
                    copy_line(target + at, source + at)
                    at += line
                copy_line(target + (count - line), source + (count - line))
            elif count >= width:
                store_words(target, load_words(source))
                store_words(target + (count - width), load_words(source + (count - width)))
            else:
                for i in range(count):
                    target[i] = source[i]

        @script
        def copy(target: ~item, source: ~item, count: i32, streams: bool):
            if streams and count >= least_streamed:
                at = cast((u64(0) - cast(target, u64)) % CACHE_LINE // item.nbytes, i64)
                copy_through_cache(target, source, at)
                while at + line <= count:
                    for vector in in_registers(line // width):
                        stream_words(target + (at + vector * width), load_words(source + (at + vector * width)))
                    at += line
                copy_through_cache(target + at, source + at, count - at)
            else:
                copy_through_cache(target, source, count)

        @script
        def copy_segment(target: ~item, source: ~item, count: i64, room: i64, streams: bool):
            if count + burst <= room and count <= 16 * burst:
                end, is_done = target + count, False
                while not is_done:
                    for vector in in_registers(burst // width):
                        store_words(target + vector * width, load_words(source + vector * width))
                    target, source = target + burst, source + burst
                    is_done = target >= end
            else:
                copy(target, source, count, streams)

        @script
        def prefetch_start(source: ~item):
            """If the run is longer, the hardware takes over."""
            for i in in_registers(2):
                prefetch(source + i * line)

        self.should_stream, self.finish, self.prefetch_start = should_stream, output.finish, prefetch_start
        self.burst, self.copy, self.copy_segment = burst, copy, copy_segment
