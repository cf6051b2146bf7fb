"""Linear layers. The product is torch's wherever that is faster, and either way a cheap input is not kept."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.linear import beats_torch, gradients, linear_op
from hpex_hidet.integrations.transformers import _logits, _recipes, _small_weight
from hpex_hidet.integrations.transformers._modules import Finding, Replacement, is_plain

_FEWEST_ROWS_TO_CAST = 64  # autocast keeps a weight that it has cast, which is worth more than our product to fewer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_ours(device: torch.device, dtype: torch.dtype) -> bool:
    return beats_torch(device, dtype)


def _lowered(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    return [tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors]


def _torchs_gradients(grad: Tensor, x: Any, weight: Tensor, needs: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    rows = grad.reshape(-1, grad.shape[-1])
    return grad @ weight if needs[0] else None, rows.mT @ x.reshape(len(rows), -1), rows.sum(0) if needs[2] else None


class _FromRecipe(torch.autograd.Function):
    """Autograd casts each gradient to its tensor's dtype, so no cast copy is kept either."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, recipe: Any) -> Tensor:
        ctx.save_for_backward(weight, *recipe.sources)
        ctx.make, ctx.is_ours = recipe.make, _is_ours(x.device, dtype)
        return (linear_op if ctx.is_ours else nn.functional.linear)(*_lowered(dtype, x, weight, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *sources = ctx.saved_tensors
        x, weight = _lowered(grad.dtype, ctx.make(*sources), weight)
        if ctx.is_ours and weight.stride(-1) != 1:  # so that a transposed parameter's gradient is laid out as it is
            dx, _, dbias = gradients(grad, None, weight, (ctx.needs_input_grad[0], False, ctx.needs_input_grad[2]))
            return dx, gradients(x, grad, None, (False, True, False))[1].mT, dbias, None, None  # type: ignore[union-attr]
        return *(gradients if ctx.is_ours else _torchs_gradients)(grad, x, weight, ctx.needs_input_grad), None, None


def product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Of the three in `dtype`."""
    if weight.requires_grad and torch.is_grad_enabled() and x.numel() and (recipe := _recipes.of(x)):
        return _FromRecipe.apply(x, weight, bias, dtype, recipe)
    return (linear_op if _is_ours(x.device, dtype) else nn.functional.linear)(*_lowered(dtype, x, weight, bias))


def _product_dtype(x: Any, weight: Any, bias: Any) -> torch.dtype | None:
    """None for a call that is the stock module's to make, or to refuse."""
    if not (is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))) or not x.dim():
        return None
    if (dtype := autocast_dtype(x)) is None:
        return x.dtype if weight.dtype is x.dtype and (bias is None or bias.dtype is x.dtype) else None
    is_decoding = not torch.is_grad_enabled() and x.numel() < _FEWEST_ROWS_TO_CAST * x.shape[-1]
    return None if is_decoding and weight.dtype is not dtype else dtype


def _replacement(is_transposed: bool) -> Replacement:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        weight, bias = self.weight, self.bias
        if len(arguments) != 1 or keywords:
            return self.stock_forward(*arguments, **keywords)
        x = arguments[0]
        if type(weight) is _small_weight.SmallWeight and weight.is_transposed == is_transposed:
            return self.stock_forward(x) if (y := _small_weight.product(x, weight, bias)) is None else y
        if not (dtype := _product_dtype(x, weight, bias)):
            return self.stock_forward(x)
        matrix = weight.mT if is_transposed else weight
        if not torch.compiler.is_compiling() and _logits.are_awaited_from(self):
            return _logits.deferred(product, x, matrix, bias, dtype)
        return product(x, matrix, bias, dtype)

    return Replacement("linear", {"forward": forward})


_REPLACEMENTS = {nn.Linear.forward: _replacement(is_transposed=False), Conv1D.forward: _replacement(is_transposed=True)}


def examine(module: nn.Module) -> Finding:
    if replacement := _REPLACEMENTS.get(type(module).forward):
        return replacement
    return "it has a forward of its own" if isinstance(module, nn.Linear | Conv1D) else None
