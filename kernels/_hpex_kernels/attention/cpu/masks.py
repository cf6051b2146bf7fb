"""Applies an attention mask to vectors of scores, whose lanes are consecutive keys."""

import math

from hidet.lang import i32, i64, meta, u8

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cpu.elements import Elements, partial_loader
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.packing import keep_flagged, load_flags
from _hpex_kernels.lib.cpu.vector import add, keep_first, one_unless, reduce_lanes, splat, vec
from _hpex_kernels.lib.script import script, smaller

_LONG_STRIDE = 256


class Mask:
    """`apply(scores, mask, count)` reads `count` entries of one row, and leaves the lanes after them undefined.

    `hides(mask, offsets, step, rows, count)` tells whether `count` keys are hidden from every one of `rows` rows,
    whose offsets lie `step` apart.

    `narrow(reach, mask, offsets, rows)` takes from both ends of a range of keys the vectors that no row sees.
    """

    def __init__(self, problem: Problem, lanes: int):
        self.given, is_flags = problem.mask is not None, problem.mask == "bool"
        biases = Elements("float32" if is_flags else problem.mask or "float32", lanes)
        load = partial_loader(load_flags, u8, lanes) if is_flags else biases.load
        self.pointer, total = ~u8 if is_flags else biases.pointer, reduce_lanes(add, lanes)

        @script
        def apply(scores: vec, mask: self.pointer, count: i32) -> vec:
            if is_flags:
                return keep_flagged(scores, load(mask, count), -math.inf)
            return scores + load(mask, count)

        @script
        def hides(mask: self.pointer, offsets: ~i64, step: i32, rows: i32, keys: i32) -> bool:
            visible = splat(0.0)
            for row in range(rows):
                for key, count in chunks(keys, lanes):
                    scores = apply(splat(0.0), mask + offsets[row * step] + key, count)
                    visible += keep_first(one_unless(scores, -math.inf), count, 0.0)
            return total(~visible) == 0.0

        @script
        def narrow(reach: ~i32, mask: self.pointer, offsets: ~i64, rows: i32):
            first, end = reach[0], reach[1]
            for stride in meta.each([_LONG_STRIDE, lanes]):
                while first < end and hides(mask + first, offsets, 1, rows, smaller(end - first, i32(stride))):
                    first += stride
                last = first + (end - first - 1) // stride * stride
                while first < last and hides(mask + last, offsets, 1, rows, end - last):
                    end = last
                    last -= stride
            reach[0], reach[1] = smaller(first, end), end

        self.apply, self.hides, self.narrow = apply, hides, narrow
