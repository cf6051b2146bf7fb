"""Turns the input into 16-bit integers, which a CPU multiplies twice as fast as floats.

Each group of a row has its own power of two. One digit keeps 15 bits of the group's largest value, and two keep 29.
A line's record for a group holds the digits, what they are worth, and the sum that cancels the codes' offset.
"""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor, u32, void

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.vector import add, reduce_lanes, vec
from _hpex_kernels.lib.script import larger, primitive, script
from _hpex_kernels.quantized_linear.cpu_schedule import DIGITS, RECORD
from _hpex_kernels.quantized_linear.problem import GROUP, Problem

WORTH, OFFSET = GROUP // 2, GROUP // 2 + 1
"""Places in a record."""
_DIGIT_BITS = 14
_RADIX = 2.0**_DIGIT_BITS
_BIAS, _NOT_FINITE = 127, 255  # of a float32's exponent

_magnitude = primitive("magnitude_of", [vec], vec, "(vec)((words)a & 0x7fffffff)")
_larger_magnitude = primitive(
    "larger_magnitude", [vec, vec], vec, "(vec)((integers)a > (integers)b ? (integers)a : (integers)b)"
)
"""NaN is the largest."""
_exponent_of = primitive("biased_exponent", [f32], i32, "__builtin_bit_cast(int32_t, a) >> 23")
_with_exponent = primitive("with_biased_exponent", [i32], f32, "__builtin_bit_cast(float, a << 23)")
_signs_of_infinities = primitive(
    "signs_of_infinities", [vec], vec, "a == __builtin_inff() ? vec{} + 1 : a == -__builtin_inff() ? vec{} - 1 : vec{}"
)
_nearest_digit = primitive("nearest_digit", [vec], vec, "(a < 32767 ? a : vec{} + 32767) + 0x1.8p23f - 0x1.8p23f")
_store_digits = primitive(
    "store_digits",
    [~u32, vec],
    void,
    "(void)(*(halves *)a = __builtin_convertvector(__builtin_convertvector(b, integers), halves))",
)


def _group_rounder(problem: Problem, lanes: int) -> Function:
    """`round_group(records, source, count)` fills one record for each digit. Zeros follow `count` items."""
    items, vectors, offset = Elements(problem.dtype, lanes), GROUP // lanes, 2 ** (problem.bits - 1)
    largest_of, sum_of = reduce_lanes(_larger_magnitude, lanes, vectors), reduce_lanes(add, lanes, vectors)

    @script
    def round_group(records: ~u32, source: items.pointer, count: i32):
        values, others = register_tensor(vec, [vectors]), register_tensor(vec, [vectors])
        for i in in_registers(vectors):
            values[i] = items.load(source + i * lanes, count - i * lanes)
            others[i] = _magnitude(values[i])
        largest = largest_of(others)
        exponent = larger(_exponent_of(largest), i32(_DIGIT_BITS + 1))
        gain = _with_exponent(2 * _BIAS + _DIGIT_BITS - exponent)
        worth = _with_exponent(exponent - _DIGIT_BITS) if largest > 0.0 else 0.0
        next_worth = worth * (1.0 / _RADIX)
        if exponent == _NOT_FINITE:
            gain, worth, next_worth = 1.0, largest, 0.0
            for i in in_registers(vectors):
                values[i] = _signs_of_infinities(values[i])
        for digit in in_registers(DIGITS[problem.dtype]):
            record = records + digit * RECORD
            for i in in_registers(vectors):
                values[i] = values[i] * gain
                others[i] = _nearest_digit(values[i])
                values[i] = values[i] - others[i]
                _store_digits(record + i * lanes // 2, others[i])
            floats = cast(record, ~f32)
            floats[WORTH], record[OFFSET] = worth, cast(cast(sum_of(others), i32) * -offset, u32)
            gain, worth = _RADIX, next_worth

    return round_group


def rows_rounder(problem: Problem, lanes: int) -> Function:
    round_group, digits = _group_rounder(problem, lanes), DIGITS[problem.dtype]

    @out_of_line
    @script
    def round_rows(
        records: ~u32, x: Elements(problem.dtype, lanes).pointer, step: i64, rows: i32, depth: i64, lines: i32
    ):
        """Gives strips of `[groups, lines]` records. Zeros fill up the last."""
        groups, strip_rows = ceil_div(depth, GROUP), lines // digits
        for row in range(ceil_div(rows, strip_rows) * strip_rows):
            own = records + (row // strip_rows * groups * lines + row % strip_rows * digits) * RECORD
            length = cast(depth, i32) if row < rows else 0
            for group in range(groups):
                round_group(
                    own + cast(group, i64) * lines * RECORD, x + row * step + group * GROUP, length - group * GROUP
                )

    return round_rows
