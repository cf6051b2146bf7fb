"""The gradients of RoPE's tables on the CPU. A worker takes whole rows of the tables."""

from hidet.lang import cast, f32, i32, i64, meta, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.rope.cpu.rotation import pair_loader, pair_storer
from _hpex_kernels.rope.maths import table_terms
from _hpex_kernels.rope.schedule import CpuSums, TablesProblem


def differentiate(problem: TablesProblem, schedule: CpuSums, target: Target):
    lanes, rotary, run, has_sin = target.lanes, problem.rotary, schedule.run, problem.pairing != "cached"
    grads, inputs, floats = (Elements(dtype, lanes) for dtype in (problem.grad, problem.input, "float32"))
    load_grad, load_x, load_sums = (pair_loader(problem, elements, lanes) for elements in (grads, inputs, floats))
    store_sums, sum_count = pair_storer(problem, Output("float32", lanes, None), lanes), 4 if has_sin else 2

    @script
    def add_to_row(row: ~f32, at: i32, count: i32, first: vec, second: vec):
        before = register_tensor(vec, [2])
        load_sums(before, row, at, count)
        store_sums(row, at, count, False, before[0] + first, before[1] + second)

    @script
    def add_run(
        dcos: ~f32, dsin: ~f32, grad: grads.pointer, x: inputs.pointer, grad_offsets: ~i64, x_offsets: ~i64, uses: i32
    ):
        for at, count in chunks(rotary // 2, lanes):
            g, values, sums = register_tensor(vec, [2]), register_tensor(vec, [2]), register_tensor(vec, [sum_count])
            for i in meta.range(sum_count):
                sums[i] = splat(0.0)
            for use in range(uses):
                load_grad(g, grad + grad_offsets[use], at, count)
                load_x(values, x + x_offsets[use], at, count)
                for i in meta.range(sum_count):
                    sums[i] += table_terms(g, values, has_sin)[i]
            add_to_row(dcos, at, count, sums[0], sums[1])
            if has_sin:
                add_to_row(dsin, at, count, sums[2], sums[3])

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
        for worker in parallel(workers):
            grad_offsets, x_offsets = register_tensor(i64, [run]), register_tensor(i64, [run])
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    start, first, tokens = cast(row, i64) * rotary, row, 1
                    for column, count in chunks(rotary, lanes):
                        floats.store(dcos + start + column, splat(0.0), count)
                        if has_sin:
                            floats.store(dsin + start + column, splat(0.0), count)
                    if problem.indexed:
                        first, tokens = cast(bounds[row], i32), cast(bounds[row + 1] - bounds[row], i32)
                    for place in range(tokens):
                        token = first + place
                        if problem.indexed:
                            token = cast(order[token], i32)
                        own_grad, own_x = grad + row_offset(token, *grad_tokens), x + row_offset(token, *x_tokens)
                        for turn in range(cast(ceil_div(uses, run), i32)):
                            taken = smaller(cast(uses, i32) - turn * run, i32(run))
                            for use in range(taken):
                                grad_offsets[use] = row_offset(turn * run + use, *grad_uses)
                                x_offsets[use] = row_offset(turn * run + use, *x_uses)
                            add_run(dcos + start, dsin + start, own_grad, own_x, grad_offsets, x_offsets, taken)

    return [rope_tables]
