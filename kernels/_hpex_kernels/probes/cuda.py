"""One warp each, with as little as possible between memory and the thing under test."""

from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import attrs, cast, f32, i64, meta, register_tensor, repeat, spatial, u16, u32
from hidet.lang.cuda import syncthreads, threadIdx

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda import maths
from _hpex_kernels.lib.cuda.elements import PACK, WIDEN
from _hpex_kernels.lib.cuda.fp8 import fp8_packer
from _hpex_kernels.lib.cuda.global_sums import Fragments
from _hpex_kernels.lib.cuda.mma import MMA, fp8_multiplier, load_matrices, load_transposed
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, SharedTile, shared_at
from _hpex_kernels.lib.cuda.tile_copy import commit_copies, gatherer, wait_for_copies
from _hpex_kernels.lib.cuda.warp_step import WordWidener
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.probes.schedule import VALUES, Problem, Schedule


def _shared_out(count: int):
    """This lane's part of `range(count)`."""
    return (repeat(count // WARP) * spatial(WARP)).on(threadIdx.x)


def echo(problem: Problem, schedule: Schedule, target: Target):
    """Writes its arguments back. `source[0]` goes by way of the last word of dynamic shared memory."""
    count = schedule.shared_bytes // 8

    @script
    def probe_echo(source: ~i64, null: ~i64, integers: ~i64, reals: ~f32, real: f32, integer: i64):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        attrs.cuda.dynamic_smem_bytes = schedule.shared_bytes
        for i in _shared_out(count):
            shared_at(0, i64)[i] = source[0] + (count - 1 - i)
        syncthreads()
        if threadIdx.x == 0:
            integers[0] = shared_at(0, i64)[count - 1]
            integers[1] = cast(null, i64)
            integers[2] = integer
            reals[0] = real

    return [probe_echo]


def pack(problem: Problem, schedule: Schedule, target: Target):
    @script
    def probe_pack(source: ~f32, result: ~u32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        for i in _shared_out(VALUES // 2):
            result[i] = PACK[problem.dtype](source[2 * i], source[2 * i + 1])

    return [probe_pack]


def pack_fp8(problem: Problem, schedule: Schedule, target: Target):
    pack_four = fp8_packer(problem.dtype, target)

    @script
    def probe_pack_fp8(source: ~f32, result: ~u32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        for i in _shared_out(VALUES // 4):
            result[i] = pack_four(source[4 * i], source[4 * i + 1], source[4 * i + 2], source[4 * i + 3])

    return [probe_pack_fp8]


def widen_fp8(problem: Problem, schedule: Schedule, target: Target):
    widener = WordWidener(problem.dtype, target)

    @script
    def probe_widen_fp8(source: ~u32, result: ~u32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        for i in _shared_out(VALUES // 4):
            widener.widen(result + 2 * i, result + 2 * i + 1, source[i])

    return [probe_widen_fp8]


def _scalar_probe(item: DataType, instruction: Function):
    @script
    def probe_scalar(source: ~item, result: ~f32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        for i in _shared_out(VALUES):
            result[i] = instruction(source[i])

    return [probe_scalar]


def widen(problem: Problem, schedule: Schedule, target: Target):
    return _scalar_probe(u16, WIDEN[problem.dtype])


def exp2(problem: Problem, schedule: Schedule, target: Target):
    return _scalar_probe(f32, maths.exp2)


def red(problem: Problem, schedule: Schedule, target: Target):
    """Stores one fragment, and adds another to it atomically. The source holds the two terms of each sum in turn."""
    fragments = Fragments(target)

    @script
    def probe_red(source: ~f32, result: ~f32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        terms, first = register_tensor(f32, [2, 4]), threadIdx.x * fragments.lane_pitch
        for turn, i in unrolled(2, 4):
            terms[turn, i] = source[2 * (first + i * fragments.term_pitch) + turn]
        fragments.store(result + first, ~terms[0, 0])
        syncthreads()
        fragments.add(result + first, ~terms[1, 0])

    return [probe_red]


def ldmatrix(problem: Problem, schedule: Schedule, target: Target):
    """Lane i points at row 5i mod 32 of the source, and writes the four words that it receives."""
    load = load_transposed if problem.transposed else load_matrices

    @script
    def probe_ldmatrix(source: ~u32, result: ~u32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        attrs.cuda.dynamic_smem_bytes = schedule.shared_bytes
        received = register_tensor(u32, [4])
        for i in _shared_out(schedule.shared_bytes // 4):
            shared_at(0, u32)[i] = source[i]
        syncthreads()
        load(received, threadIdx.x * 5 % WARP * CHUNK)
        for i in unrolled(4):
            result[4 * threadIdx.x + i] = received[i]

    return [probe_ldmatrix]


def mma(problem: Problem, schedule: Schedule, target: Target):
    """Each lane takes four words of A and then two of B, and adds the product to its four sums twice."""
    multiply = fp8_multiplier(problem.dtype, problem.b_dtype) if problem.b_dtype else MMA[problem.dtype]

    @script
    def probe_mma(source: ~u32, result: ~f32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        operands, sums = register_tensor(u32, [6]), register_tensor(f32, [4])
        for i in unrolled(6):
            operands[i] = source[6 * threadIdx.x + i]
        for i in unrolled(4):
            sums[i] = 0.0
        for _ in unrolled(2):
            multiply(sums, ~sums[2], operands, ~operands[4])
        for i in unrolled(4):
            result[4 * threadIdx.x + i] = sums[i]

    return [probe_mma]


def cp_async(problem: Problem, schedule: Schedule, target: Target):
    """Copies 13 x 40 values into a tile of 16 x 64, whose rest must turn from ones to zeros, and writes it all out."""
    tile, count = SharedTile("float16", 16, 64), schedule.shared_bytes // 4
    load = gatherer(tile, WARP, True, lambda row, stride: row * stride, meta.types([i64]))

    @script
    def probe_cp_async(source: ~u16, result: ~u32):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        attrs.cuda.dynamic_smem_bytes = schedule.shared_bytes
        for i in _shared_out(count):
            shared_at(0, u32)[i] = u32(0xFFFFFFFF)
        syncthreads()
        load(0, source, 13, 40, 40)
        commit_copies()
        wait_for_copies(0)
        syncthreads()
        for i in _shared_out(count):
            result[i] = shared_at(0, u32)[i]

    return [probe_cp_async]
