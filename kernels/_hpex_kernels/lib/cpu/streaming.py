"""Storing an output past the cache, which saves reading each of its lines first."""

from hidet.lang import boolean, i32, i64, void, void_p

from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.cpu.elements import whole_stores
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.script import primitive, script

_STREAM = whole_stores("stream", "stream({}, {})")
_is_resident = primitive("is_resident", [void_p], boolean, "is_resident(a)")
_fence = primitive("fence_streams", [], void, "sfence()")
stream_words = primitive("stream_words", [void_p, words], void, "stream((vec *)a, (vec)b)")


class Output:
    """An output that is streamed if it has `streams_from` bytes or more, and never if that is None, as for FP8.

    A stage asks `should_stream(start, items)` before its workers start. They pass the answer to each
    `store(target, values, count, streams)`, and at their end to `finish(streams)`.
    """

    def __init__(self, dtype: Dtype, lanes: int, streams_from: int | None):
        elements, stream_whole = elements_of(dtype, lanes), _STREAM.get(dtype)
        may_stream = streams_from is not None
        self.pointer, item_bytes = elements.pointer, elements.item.nbytes

        @script
        def should_stream(start: self.pointer, items: i64) -> bool:
            """Not into fresh pages, which Linux clears at their first use and so leaves in the cache."""
            if may_stream:
                return items * item_bytes >= streams_from and _is_resident(start + items // 2)
            return False

        @script
        def store(target: self.pointer, values: vec, count: i32, streams: bool):
            if not may_stream:
                elements.store(target, values, count)
            elif streams and count >= lanes:
                stream_whole(target, values)
            else:
                elements.store(target, values, count)

        @script
        def finish(streams: bool):
            """Other threads might otherwise not yet see the last stores."""
            if may_stream and streams:
                _fence()

        self.should_stream, self.store, self.finish = should_stream, store, finish
