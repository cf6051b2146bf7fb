"""The functions on CUDA. Memory is the limit, so they are CUDA's accurate ones. A task is one access to a row."""

from hidet.ir.expr import Expr
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.fast_math.maths import gradient
from _hpex_kernels.fast_math.schedule import CudaSchedule, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import precise_exp, rsqrt
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, sqrt, unrolled

_FUNCTIONS = {"exp": precise_exp, "sqrt": sqrt, "rsqrt": rsqrt}


def apply(problem: Problem, schedule: CudaSchedule, target: Target):
    lanes, tasks, threads = problem.cuda_lanes, schedule.tasks, schedule.threads
    inputs, outputs = Elements(problem.input, lanes), Elements(problem.output, lanes)
    one_input, one_output = Elements(problem.input, 1), Elements(problem.output, 1)
    mapping = repeat(tasks, 1, attrs="uu") * spatial(1, threads)

    def result(x: Expr, grad: Expr):
        return gradient(problem.function, x, grad) if problem.backward else _FUNCTIONS[problem.function](x)

    @script
    def offset_of(at: i64, width: i64, middle: i64, strides: Strides) -> i64:
        """Where the input is of the output's element `at`."""
        if at < width:  # all of a dense tensor, which so pays for no division
            return at
        row = at // width
        return offset_at([at - row * width, row % middle, row // middle], strides)

    @script
    def apply_to_one(x: inputs.pointer, grad: inputs.pointer, y: outputs.pointer):
        values = register_tensor(f32, [2])
        one_input.load(values, x)
        if problem.backward:
            one_input.load(~values[1], grad)
        values[0] = result(values[0], values[1])
        one_output.store(y, values)

    @script
    def fast_math(
        x: inputs.pointer,
        grad: inputs.pointer,
        y: outputs.pointer,
        width: i64,
        middle: i64,
        outer: i64,
        x_strides: Strides,
        grad_strides: Strides,
        workers: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(width * middle * outer, tasks * threads * lanes)
        attrs.cuda.block_dim = threads
        size, first = width * middle * outer, cast(blockIdx.x, i64) * (tasks * threads * lanes)
        values, grads = register_tensor(f32, [tasks, lanes]), register_tensor(f32, [tasks, lanes])
        for task, thread in mapping.on(threadIdx.x):
            at = first + (task * threads + thread) * lanes
            if at + lanes <= size:
                inputs.load(~values[task, 0], x + offset_of(at, width, middle, *x_strides))
                if problem.backward:
                    inputs.load(~grads[task, 0], grad + offset_of(at, width, middle, *grad_strides))
        for task, thread in mapping.on(threadIdx.x):
            at = first + (task * threads + thread) * lanes
            if at + lanes <= size:
                for i in unrolled(lanes):
                    values[task, i] = result(values[task, i], grads[task, i])
                outputs.store(y + at, ~values[task, 0])
        # Only a tensor of one row can end in less than an access.
        if lanes > 1 and blockIdx.x == 0 and threadIdx.x < cast(size % lanes, i32):
            last = size - 1 - threadIdx.x
            apply_to_one(x + last, grad + last, y + last)

    return [fast_math]
