"""Kernels that Hidet's own `@hidet.script` has read."""

import math

import pytest
import torch
from torch import Tensor

from hpex_hidet import custom_op, script, tuning  # before Hidet, whose import would change the process

# isort: split

import hidet
from hidet.lang import attrs, f16, f32, i32, shared_tensor, spatial
from hidet.lang.cuda import atomic_add, blockDim, blockIdx, dynamic_shared_memory, gridDim, syncthreads, threadIdx

pytestmark = pytest.mark.filterwarnings("ignore:ast.*is deprecated")


def product_of(rows, columns, depth):
    @hidet.script
    def product(a: f32[rows, depth], b: f32[depth, columns], c: f32[rows, columns]):
        attrs.cuda.grid_dim = (columns + 7) // 8, (rows + 3) // 4
        attrs.cuda.block_dim = 8, 4
        column, row = blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y
        if row < rows and column < columns:
            total = 0.0
            for k in range(depth):
                total += a[row, k] * b[k, column]
            c[row, column] = total

    return product


product = script.kernel(product_of(9, 21, 5))
A, B, C = torch.rand(9, 5), torch.rand(5, 21), torch.empty(9, 21)


def test_a_kernel_with_a_grid_of_two_axes_runs_in_the_emulator_and_compiles_for_a_gpu():
    assert "emulator" in repr(product.check(torch.matmul, A, B, C))
    product(A, B, c := torch.empty(9, 21))
    torch.testing.assert_close(c, A @ B)
    assert tuning.inspect(product, A, B, C, arch="sm_90")[0].threads == 32


@pytest.mark.parametrize(
    ("a", "error", "message"),
    [
        (A.half(), TypeError, "a must be a tensor of float32, got float16"),
        (3, TypeError, "a must be a tensor of float32"),
        (A[:8], script.KernelError, r"a must have shape \[9, 5\]"),
        (A.flatten(), script.KernelError, r"a must have shape \[9, 5\]"),
        (A.T.contiguous().T, script.KernelError, "a must be contiguous"),
        (torch.rand(9, 6)[:, :5], script.KernelError, "a must be contiguous"),
    ],
)
def test_tensors_must_match_the_annotations(a, error, message):
    with pytest.raises(error, match=message):
        product(a, B, C)


with hidet.script_module() as module:

    @hidet.script
    def put(target: ~f32, value: f32):
        target[0] = max(math.exp(value), 1.0)

    @hidet.script
    def reverse_blocks(count: i32, x: ~f32, scale: f32, y: ~f32, blocks: ~i32):
        attrs.cuda.grid_dim = (count + 31) // 32
        attrs.cuda.block_dim = 64
        attrs.cuda.dynamic_smem_bytes = 128
        first, second = shared_tensor(f32, [32]), dynamic_shared_memory(0, f32)
        source = x + blockIdx.x * 32
        for i in spatial(32).on(threadIdx.x):
            first[i] = source[i]
        syncthreads()
        for i in spatial(32).on(threadIdx.x):
            second[i] = first[31 - i]
            put(~y[blockIdx.x * 32 + i], second[i] * scale)
        if threadIdx.x == 0:
            atomic_add(blocks, gridDim.x)


def test_a_module_with_a_helper_pointers_and_numbers_becomes_an_operator():
    def outputs(x: Tensor, scale: float) -> Tensor:
        return x.new_empty(x.shape)

    counter, x = torch.zeros(1, dtype=torch.int32), torch.randn(96)
    op = custom_op("tests::stock", module, outputs, parameters=lambda x, scale, y: (len(x), x, scale, y, counter))
    torch.testing.assert_close(op(x, 2), (x.view(3, 32).flip(1).flatten() * 2).exp().clamp(min=1))
    assert counter == 9
    assert tuning.inspect(op, x, 2, arch="sm_80")[0].shared_bytes == 256


def test_faults_and_bad_numbers_raise():
    kernel, arguments = script.kernel(module), (torch.ones(32), 1.0, torch.ones(32), torch.zeros(1, dtype=torch.int32))
    with pytest.raises(script.KernelError, match="element 32 is out of bounds for x, which has 32"):
        kernel(64, *arguments)
    with pytest.raises(script.KernelError, match="count must fit in int32"):
        kernel(2**31, *arguments)
    with pytest.raises(TypeError, match="count must be of type int"):
        kernel(32.0, *arguments)


def test_what_cannot_be_compiled_is_refused():
    @hidet.script
    def in_half(x: ~f16):
        attrs.cuda.grid_dim, attrs.cuda.block_dim = 1, 1
        x[0] = 1

    with pytest.raises(script.KernelError, match="cannot use float16") as caught:
        script.kernel(in_half)(torch.ones(1).half())
    assert caught.value.filename == __file__
    with pytest.raises(script.KernelError, match="pass the script module"):
        script.kernel(reverse_blocks)(1, A, 1.0, C, C.int())
    with pytest.raises(script.KernelError, match="expected one function with attrs"):
        script.kernel(put)
    with pytest.raises(TypeError, match="space must be None"):
        script.kernel(module, space={"a": [1]})


def test_it_can_be_the_gpu_body_of_a_kernel_for_the_cpu():
    @script.kernel
    def both(a, b, c):
        for i, j in script.parallel(c.shape):
            c[i, j] = sum(a[i, k] * b[k, j] for k in range(len(b)))

    both.cuda(product_of(9, 21, 5))
    for emulator in (False, True):
        with tuning.force(emulator=emulator):
            both.check(torch.matmul, A, B, C)


@script.kernel
@hidet.script
def scatter(places: ~i32, counts: ~i32, order: ~i32):
    attrs.cuda.grid_dim, attrs.cuda.block_dim = 1, 4
    own = shared_tensor(i32, [6])
    own[places[threadIdx.x]] = threadIdx.x
    order[atomic_add(~counts[places[threadIdx.x]], 1)] = own[places[threadIdx.x]]


@pytest.mark.parametrize(
    ("places", "message", "counted"),
    [
        ([0, 1, -3, 2], "element -3 is out of bounds for own", [1, 1, 1, 0]),
        ([0, 1, 5, 2], "element 5 is out of bounds for counts", [1, 1, 1, 0]),
        ([1, 1, 1, 1], "element 3 is out of bounds for order", [0, 4, 0, 0]),
    ],
)
def test_a_bad_access_is_skipped_and_reported(places, message, counted):
    counts, order = torch.zeros(4, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    with pytest.raises(script.KernelError, match=message) as caught:
        scatter(torch.tensor(places, dtype=torch.int32), counts, order)
    assert (caught.value.filename, counts.tolist()) == (__file__, counted)
