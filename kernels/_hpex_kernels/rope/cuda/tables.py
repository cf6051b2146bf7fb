"""The gradients of RoPE's tables on CUDA. A task is two chunks of a table's row, whose uses a few threads share."""

from hidet.ir.expr import Expr
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import add, reduce_lanes
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.rope.cuda.rotation import pair_spacing
from _hpex_kernels.rope.maths import table_terms
from _hpex_kernels.rope.schedule import CudaSums, TablesProblem


def differentiate(problem: TablesProblem, schedule: CudaSums, target: Target):
    lanes, rotary, ways, has_sin = problem.cuda_lanes, problem.rotary, schedule.ways, problem.pairing != "cached"
    grads, inputs, floats = (Elements(dtype, lanes) for dtype in (problem.grad, problem.input, "float32"))
    row_tasks, block_tasks, tables = rotary // (2 * lanes), schedule.threads // ways, 2 if has_sin else 1
    task_step, chunk_gap, pair_step, member_gap = pair_spacing(problem.pairing, rotary, lanes)
    sum_of_ways = reduce_lanes(add, ways)

    def pair(registers: Expr, i: Expr):
        return [registers[i * pair_step], registers[i * pair_step + member_gap]]

    @script
    def add_use(sums: ~f32, grad: grads.pointer, x: inputs.pointer):
        """`sums` has the two chunks of each table in turn."""
        g, values = register_tensor(f32, [2 * lanes]), register_tensor(f32, [2 * lanes])
        for chunk in unrolled(2):
            grads.load(~g[chunk * lanes], grad + chunk * chunk_gap)
            inputs.load(~values[chunk * lanes], x + chunk * chunk_gap)
        for i in unrolled(lanes):
            for term in meta.range(2 * tables):
                at = term // 2 * 2 * lanes + i * pair_step + term % 2 * member_gap
                sums[at] += table_terms(pair(g, i), pair(values, i), has_sin)[term]

    @script
    def rope_tables(
        grad: grads.pointer,
        x: inputs.pointer,
        order: ~i64,
        bounds: ~i64,
        dcos: ~f32,
        dsin: ~f32,
        rows: i64,
        uses: i64,
        grad_tokens: Rows,
        grad_uses: Rows,
        x_tokens: Rows,
        x_uses: Rows,
        workers: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(rows * row_tasks, block_tasks)
        attrs.cuda.block_dim = schedule.threads
        task, way = cast(blockIdx.x, i64) * block_tasks + threadIdx.x // ways, threadIdx.x % ways
        row, column = cast(task // row_tasks, i32), cast(task % row_tasks, i32) * task_step
        sums = register_tensor(f32, [tables * 2 * lanes])
        for i in unrolled(tables * 2 * lanes):
            sums[i] = 0.0
        if row < rows:
            first, tokens = row, 1
            if problem.indexed:
                first, tokens = cast(bounds[row], i32), cast(bounds[row + 1] - bounds[row], i32)
            for place in range(tokens):
                token = first + place
                if problem.indexed:
                    token = cast(order[token], i32)
                own_grad = grad + row_offset(token, *grad_tokens) + column
                own_x = x + row_offset(token, *x_tokens) + column
                for turn in range(ceil_div(cast(uses, i32) - way, ways)):
                    use = turn * ways + way
                    add_use(sums, own_grad + row_offset(use, *grad_uses), own_x + row_offset(use, *x_uses))
        for i in unrolled(tables * 2 * lanes):
            sums[i] = sum_of_ways(sums[i])
        if row < rows and way == 0:
            for chunk in unrolled(2):
                at = cast(row, i64) * rotary + column + chunk * chunk_gap
                floats.store(dcos + at, ~sums[chunk * lanes])
                if has_sin:
                    floats.store(dsin + at, ~sums[(2 + chunk) * lanes])

    return [rope_tables]
