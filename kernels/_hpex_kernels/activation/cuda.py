"""The activations on CUDA. A task is one access to a row, and a thread starts all of its loads before it computes."""

from hidet.lang import attrs, cast, f32, i64, register_tensor, repeat, spatial, u32
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.activation.maths import element_function
from _hpex_kernels.activation.schedule import CudaSchedule, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS, Elements
from _hpex_kernels.lib.cuda.maths import fast_divide, fast_exp, precise_exp
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, unrolled


@script
def _reciprocal(x: f32) -> f32:
    return fast_divide(1.0, x)


@script
def _divide(a: i64, b: i64) -> i64:
    """A GPU has no instruction for it, and 64 bits take several times as long as 32."""
    if a < b:  # all of a dense tensor
        return 0
    if a >> 32 == 0:
        return cast(a, u32) // cast(b, u32)
    return a // b


def apply(problem: Problem, schedule: CudaSchedule, target: Target):
    lanes, tasks, threads = problem.cuda_lanes, schedule.tasks, schedule.threads
    items, mapping = Elements(problem.dtype, lanes), repeat(tasks, 1, attrs="uu") * spatial(1, threads)
    compute = element_function(problem, f32, precise_exp if problem.dtype == "float32" else fast_exp, _reciprocal)
    pointer, access = items.pointer, items.item if lanes == 1 else WORDS[4]
    is_gated, in_halves = problem.up != "none", problem.up == "half"

    @script
    def fetch(packed: ~u32, source: pointer):
        """It only copies bits, since a thread would wait for the load in order to convert them."""
        cast(packed, ~access)[0] = cast(source, ~access)[0]

    @script
    def finish(packed_x: ~u32, packed_up: ~u32, packed_grad: ~u32, y: pointer, dup: pointer):
        xs, ups, grads = [register_tensor(f32, [lanes]) for _ in [0, 1, 2]]
        items.load(xs, cast(packed_x, pointer))
        for i in unrolled(lanes):
            ups[i], grads[i] = 0.0, 0.0
        if is_gated:
            items.load(ups, cast(packed_up, pointer))
        if problem.backward:
            items.load(grads, cast(packed_grad, pointer))
        for i in unrolled(lanes):
            results = register_tensor(f32, [2])
            compute(xs[i], ups[i], grads[i], results)
            xs[i] = results[0]
            if problem.backward:
                ups[i] = results[1]
        items.store(y, xs)
        if is_gated and problem.backward:
            items.store(dup, ups)

    @script
    def activation(
        x: pointer,
        up: pointer,
        grad: pointer,
        y: pointer,
        dup: pointer,
        width: i64,
        middle: i64,
        outer: i64,
        half: i64,
        x_strides: Strides,
        up_strides: Strides,
        grad_strides: Strides,
        workers: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(width * middle * outer, tasks * threads * lanes)
        attrs.cuda.block_dim = threads
        size, first = width * middle * outer, cast(blockIdx.x, i64) * (tasks * threads * lanes)
        xs, ups, grads = [register_tensor(u32, [tasks, 4]) for _ in [0, 1, 2]]
        rows = register_tensor(i64, [tasks])
        for task, thread in mapping.on(threadIdx.x):
            at = first + (task * threads + thread) * lanes
            if at < size:
                rows[task] = _divide(at, width)
                plane = _divide(rows[task], middle)
                index = [at - rows[task] * width, rows[task] - plane * middle, plane]
                fetch(~xs[task, 0], x + offset_at(index, x_strides))
                if in_halves:
                    fetch(~ups[task, 0], x + offset_at(index, x_strides) + half)
                elif is_gated:
                    fetch(~ups[task, 0], up + offset_at(index, up_strides))
                if problem.backward:
                    fetch(~grads[task, 0], grad + offset_at(index, grad_strides))
        for task, thread in mapping.on(threadIdx.x):
            at = first + (task * threads + thread) * lanes
            if at < size:
                if in_halves and problem.backward:
                    # Counted in whole accesses, or NVRTC splits each store into words.
                    gate = cast(y, ~access) + (at + rows[task] * width) // lanes
                    halves = [cast(gate, pointer), cast(gate + width // lanes, pointer)]
                    finish(~xs[task, 0], ~ups[task, 0], ~grads[task, 0], *halves)
                else:
                    finish(~xs[task, 0], ~ups[task, 0], ~grads[task, 0], y + at, dup + at)

    return [activation]
