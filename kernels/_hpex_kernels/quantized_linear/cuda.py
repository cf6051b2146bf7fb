"""The product on CUDA. Codes go from memory straight to the registers of the tensor core's tall operand.

Sixteen bytes are one word of each of four outputs. So lane 4g + t of a warp takes outputs 4g to 4g + 3, and inputs 8t
to 8t + 7 of every group. The order of a sum is free, so it takes the same eight of row g of `x`, in one load too. The
codes are multiplied as exact integers, and a group's sums are scaled in float32.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, shared_tensor, spatial, u16, u32
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.kernel import ITEM_BYTES, Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import PACK, WORDS, Elements, as_float, four_zeros
from _hpex_kernels.lib.cuda.fp8 import pick_bytes
from _hpex_kernels.lib.cuda.mma import MMA, as_word
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.quantized_linear.cuda_schedule import TILE_ROWS, WARP_COLUMNS, CudaSchedule
from _hpex_kernels.quantized_linear.problem import GROUP, PANEL, Problem

_OUTPUTS, _INPUTS = 4, 8  # of a lane, in one group
_SUMS = 2 * _OUTPUTS  # of a lane, in one tile: rows 2t and 2t + 1 of each output
_CHUNK = WORDS[4]


def _operand_words(problem: Problem) -> int:
    """That a lane's inputs fill."""
    return _INPUTS * ITEM_BYTES[problem.dtype] // 4


def _signed_code(words: Expr, output: Expr, place: int, bits: int) -> Expr:
    """A byte at the bottom of 2^23's mantissa is added to it, so no conversion is needed."""
    which, place = divmod(place, 32 // bits)
    word, shift = words[which * _OUTPUTS + output], place // 2 * bits + place % 2 * 16
    if bits == 4:
        word = (word >> shift % 8) & u32(0x0F0F0F0F)
    return as_float(pick_bytes(word, u32(0x4B000000), u32(0x7650 + shift // 8))) - f32(2.0**23 + 2 ** (bits - 1))


def _widener(problem: Problem) -> Function:
    """From a lane's words of codes to its operands, as `[output, word]`."""
    count, bits = _operand_words(problem), problem.bits
    pack, places = PACK.get(problem.dtype), list(range(_INPUTS))

    @script
    def widen(operands: ~u32, words: ~u32):
        values = register_tensor(f32, [_INPUTS])
        for output in unrolled(_OUTPUTS):
            for place in meta.each(places):
                values[place] = _signed_code(words, output, place, bits)
            for i in unrolled(count):
                if count == _INPUTS:
                    operands[output * count + i] = as_word(values[i])
                else:
                    operands[output * count + i] = pack(values[2 * i], values[2 * i + 1])

    return widen


def _input_reader(problem: Problem) -> Function:
    """A lane's inputs as words, of which `left` lie inside the row. The rest are zeros."""
    per_chunk, is_float = access_lanes(problem.dtype), problem.dtype == "float32"
    pointer = Elements(problem.dtype, 1).pointer

    @script
    def read(words: ~u32, source: pointer, left: i32):
        for chunk in unrolled(_INPUTS // per_chunk):
            cast(words, ~_CHUNK)[chunk] = four_zeros()
            if problem.aligned:  # only the outer test is folded
                if chunk * per_chunk < left:
                    cast(words, ~_CHUNK)[chunk] = cast(source, ~_CHUNK)[chunk]
        if not problem.aligned:
            for i in unrolled(_INPUTS):
                if i < left:
                    if is_float:
                        words[i] = as_word(source[i])
                    else:
                        words[i // 2] = words[i // 2] | cast(source[i], u32) << cast(i % 2 * 16, u32)

    return read


def _tile_multiplier(problem: Problem) -> Function:
    """Adds one group's share to the sums of one tile."""
    count, mma = _operand_words(problem), MMA[problem.dtype]

    @script
    def multiply(sums: ~f32, operands: ~u32, inputs: ~u32, factors: ~f32):
        unscaled, tall = register_tensor(f32, [_SUMS]), register_tensor(u32, [4])
        for i in unrolled(_SUMS):
            unscaled[i] = 0.0
        for step, pair in unrolled(count // 2, _OUTPUTS // 2):
            for chunk, output in unrolled(2, 2):
                tall[2 * chunk + output] = operands[(2 * pair + output) * count + 2 * step + chunk]
            mma(~unscaled[4 * pair], ~unscaled[4 * pair + 2], tall, ~inputs[2 * step])
        for i in unrolled(_SUMS):
            sums[i] += unscaled[i] * factors[i // 2]

    return multiply


def _sweep(problem: Problem, schedule: CudaSchedule) -> Function:
    """One warp's sums, over every `depth_warps`-th group from `start`. `rows` are those left from the block's first."""
    tiles, ahead, step, bits = schedule.rows // TILE_ROWS, schedule.groups, schedule.depth_warps, problem.bits
    loads, count, pointer = bits // 4, _operand_words(problem), Elements(problem.dtype, 1).pointer
    widen, read, multiply = _widener(problem), _input_reader(problem), _tile_multiplier(problem)
    load_scales = Elements("bfloat16", _OUTPUTS).load

    @script
    def add_group(sums: ~f32, words: ~u32, factors: ~f32, x: pointer, x_step: i64, rows: i32, left: i32):
        operands, inputs = register_tensor(u32, [_OUTPUTS * count]), register_tensor(u32, [count])
        widen(operands, words)
        for tile in unrolled(tiles):
            # A branch saves a single row half its products, but would keep many rows' loads apart.
            if tile == 0 or not problem.few_rows or tile * TILE_ROWS < rows:
                row = smaller(tile * TILE_ROWS + threadIdx.x % WARP // 4, rows - 1)
                read(inputs, x + row * x_step, left)
                multiply(~sums[tile * _SUMS], operands, inputs, factors)

    @script
    def sweep(sums: ~f32, x: pointer, codes: ~u32, scales: ~u16, x_step: i64, rows: i32, depth: i32, start: i32):
        words, factors = register_tensor(u32, [ahead, loads * 4]), register_tensor(f32, [ahead, _OUTPUTS])
        groups, t = ceil_div(depth, GROUP), threadIdx.x % 4
        for i in unrolled(tiles * _SUMS):
            sums[i] = 0.0
        for turn in range(ceil_div(groups - start, ahead * step)):
            first = start + turn * ahead * step
            for i in unrolled(ahead):
                group = cast(smaller(first + i * step, groups - 1), i64)
                for j in unrolled(loads):
                    source = codes + (group * bits + t * loads + j) * PANEL
                    cast(~words[i, 4 * j], ~_CHUNK)[0] = cast(source, ~_CHUNK)[0]
                load_scales(~factors[i, 0], scales + group * PANEL)
            for i in unrolled(ahead):
                if first + i * step < groups:
                    at = (first + i * step) * GROUP + t * _INPUTS
                    add_group(sums, ~words[i, 0], ~factors[i, 0], x + at, x_step, rows, depth - at)

    return sweep


def _finisher(problem: Problem, schedule: CudaSchedule) -> Function:
    """Adds up the warps' sums in a fixed order, through shared memory, and stores whole rows of the block."""
    height, width, layers = schedule.rows, schedule.column_warps * WARP_COLUMNS, schedule.depth_warps
    threads, lanes = WARP * schedule.column_warps * layers, access_lanes(problem.dtype) if problem.aligned else 1
    items, pitch = Elements(problem.dtype, lanes), width + 4  # so that a warp's rows fall in different banks
    access = _CHUNK if problem.aligned else items.item  # counted in these, or NVRTC splits a store into words

    @script
    def finish(sums: ~f32, bias: items.pointer, out: items.pointer, out_step: i64, rows: i32, columns: i32):
        shared = shared_tensor(f32, [layers, height, pitch])
        for layer, quad, t in spatial(layers, width // _OUTPUTS, 4).on(threadIdx.x):
            for tile, output, odd in unrolled(height // TILE_ROWS, _OUTPUTS, 2):
                row = tile * TILE_ROWS + 2 * t + odd
                shared[layer, row, quad * _OUTPUTS + output] = sums[tile * _SUMS + 2 * output + odd]
        syncthreads()
        totals = register_tensor(f32, [lanes])
        for turn in range(ceil_div(height * width // lanes, threads)):
            at = (turn * threads + threadIdx.x) * lanes
            row, column = at // width, at % width
            if row < smaller(rows, height) and column < columns:
                for i in unrolled(lanes):
                    totals[i] = 0.0
                if problem.has_bias:
                    items.load(totals, bias + column)
                for layer, i in unrolled(layers, lanes):
                    totals[i] += shared[layer, row, column + i]
                items.store(cast(cast(out, ~access) + (row * out_step + column) // lanes, items.pointer), totals)

    return finish


def build(problem: Problem, schedule: CudaSchedule, target: Target):
    height, width, layers = schedule.rows, schedule.column_warps * WARP_COLUMNS, schedule.depth_warps
    sweep, finish, pointer = _sweep(problem, schedule), _finisher(problem, schedule), Elements(problem.dtype, 1).pointer

    @script
    def quantized_linear(
        x: pointer,
        codes: ~u32,
        scales: ~u16,
        bias: pointer,
        out: pointer,
        rows: i64,
        columns: i64,
        depth: i64,
        x_step: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, height) * ceil_div(columns, width)
        attrs.cuda.block_dim = WARP * schedule.column_warps * layers
        attrs.cuda.min_blocks = 1  # or ptxas would spill to fit more
        sums = register_tensor(f32, [height // TILE_ROWS * _SUMS])
        down = cast(ceil_div(rows, height), i32)  # neighbouring blocks read the same weights
        top, left = cast(blockIdx.x % down, i64) * height, cast(blockIdx.x // down, i64) * width
        rows_left = cast(rows - top, i32)
        for layer, quad, _ in spatial(layers, width // _OUTPUTS, 4).on(threadIdx.x):
            output = left + quad * _OUTPUTS
            panel = smaller(output // PANEL, (columns - 1) // PANEL)  # a lane past the end repeats the last
            block, lane = panel * ceil_div(depth, GROUP) * PANEL, output % PANEL
            own_codes, own_scales = codes + block * problem.bits + lane, scales + block + lane
            sweep(sums, x + top * x_step, own_codes, own_scales, x_step, rows_left, cast(depth, i32), layer)
        finish(sums, bias + left, out + top * columns + left, columns, rows_left, cast(columns - left, i32))

    return [quantized_linear]
