"""The linear layer, and the matrix products that other ops build on."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments, Written
from hpex_hidet._ops._core.autograd import Function, first_derivative
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.linear import reference
from hpex_hidet._ops.linear.launch import launch
from hpex_hidet._ops.linear.small_calls import LINEAR
from hpex_hidet._runtime import cpu
from hpex_hidet._runtime.device import Device


class Layer(Arguments):
    input: Tensor
    weight: Tensor
    bias: Tensor | None


class Product(Arguments):
    a: Tensor
    b: Tensor
    bias: Tensor | None
    dtype: torch.dtype


class AddedProduct(Arguments):
    out: Written
    a: Tensor
    b: Tensor


def _result_shape(
    names: tuple[str, str], a: Tensor, b: Tensor, depth_axis: int, bias: Tensor | None
) -> tuple[int, ...]:
    a_name, b_name = names
    checks.has_rows(a_name, a)
    checks.has_dtype(b_name, b, (a.dtype,))
    checks.is_beside(b_name, b, a)
    if b.dim() != 2 or b.shape[depth_axis] != a.shape[-1]:
        lines = "columns" if depth_axis else "rows"
        raise ValueError(
            f"{b_name} must be a matrix with {a.shape[-1]} {lines} for {a_name} {list(a.shape)}, got {list(b.shape)}"
        )
    columns = b.shape[1 - depth_axis]
    if any(size > checks.MAX_EXTENT for size in (math.prod(a.shape[:-1]), *b.shape)):
        raise ValueError(
            f"{a_name} and {b_name} may have at most 2**30 rows and columns, got {list(a.shape)} and {list(b.shape)}"
        )
    if bias is not None:
        checks.has_dtype("bias", bias)
        checks.has_shape("bias", bias, (columns,))
        checks.is_beside("bias", bias, a)
    return *a.shape[:-1], columns


def _allocate_layer(call: Layer) -> Tensor:
    return call.input.new_empty(_result_shape(("input", "weight"), call.input, call.weight, 1, call.bias))


def _run_layer(device: Device, y: Tensor, call: Layer) -> Repeat | None:
    return launch(device, y, call.input, call.weight, call.bias, transposes_b=True, in_place=False)


def _allocate_product(call: Product) -> Tensor:
    shape = _result_shape(("a", "b"), call.a, call.b, 0, call.bias)
    checks.is_dtype("dtype", call.dtype, checks.FLOATS)
    return call.a.new_empty(shape, dtype=call.dtype)


def _run_product(device: Device, out: Tensor, call: Product) -> Repeat | None:
    return launch(device, out, call.a, call.b, call.bias, transposes_b=False, in_place=False)


def _check_added(call: AddedProduct) -> None:
    out, a, b = call
    checks.has_shape("out", out, _result_shape(("a", "b"), a, b, 0, None))
    checks.has_dtype("out", out)
    checks.is_beside("out", out, a)
    if out.dim() != 2 or (out.stride(1) != 1 and out.shape[1] > 1 and out.shape[0] > 0):
        raise ValueError(f"out must be a matrix with dense rows, got {list(out.shape)} with strides {out.stride()}")
    checks.has_own_elements("out", out)


def _run_added(device: Device, nothing: None, call: AddedProduct) -> Repeat | None:
    return launch(device, call.out, call.a, call.b, None, transposes_b=False, in_place=True)


def _layer_in_torch(call: Layer) -> Tensor:
    input, weight, bias = call
    with torch.autocast(input.device.type, enabled=False):
        return torch.nn.functional.linear(input, weight, None if bias is None else bias.to(input.dtype))


linear_op = Op("linear", Layer, _allocate_layer, _run_layer, reference.linear, LINEAR, _layer_in_torch)
product = Op("product", Product, _allocate_product, _run_product, reference.product, LINEAR)
"""`product(a, b, bias, dtype)` is `a[..., K] @ b[K, N] + bias`. Either operand may be a transposed view."""
_add_product = Op("add_product", AddedProduct, _check_added, _run_added, reference.add_product, LINEAR)
product.refuse_gradient("hpex_hidet's bare product has no gradient; functional.linear has one")


def add_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """`out += a @ b`, rounded once. It has no gradient, and `out` may share no memory with the operands."""
    _add_product(out, a, b)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)


def gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of `x`, the weight and the bias, each in the dtype of `grad` if it is needed. Only the weight's takes `x`."""
    dx = dweight = dbias = None
    rows = math.prod(grad.shape[:-1])
    matrix = grad.reshape(rows, grad.shape[-1])
    if 0 in matrix.stride():  # as a sum's gradient is: one copy serves all three products
        matrix = matrix.contiguous()
    if needs[0]:
        dx = first_derivative(product, matrix.view(grad.shape), weight, None, grad.dtype)
    if needs[1]:
        assert x is not None
        inputs = x.reshape(rows, x.shape[-1])
        if weight is not None and weight.stride(0) == 1 < weight.stride(1):  # or autograd would copy it to that layout
            dweight = first_derivative(product, inputs.mT, matrix, None, grad.dtype).mT
        else:
            dweight = first_derivative(product, matrix.mT, inputs, None, grad.dtype)
    if needs[2]:
        dbias = first_derivative(product, grad.new_ones(rows), matrix, None, grad.dtype)
    return dx, dweight, dbias


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_dx, needs_dweight, _ = ctx.needs_input_grad or (False, False, False)
        ctx.save_for_backward(input if needs_dweight else None, weight if needs_dx else None)
        return linear_op(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        return gradients(grad, input, weight, ctx.needs_input_grad)


linear_op.differentiate_with(Linear.apply)


def beats_torch(device: torch.device, dtype: torch.dtype) -> bool:
    """Not cuBLAS, nor the tiles of AMX."""
    if device.type != "cpu" or dtype not in checks.DTYPE_NAMES or not cpu.host_arch():
        return False
    has_tiles = {torch.bfloat16: torch.cpu._is_amx_tile_supported, torch.float16: torch.cpu._is_amx_fp16_supported}
    return not (dtype in has_tiles and has_tiles[dtype]())
