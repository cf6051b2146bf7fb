"""Holds what the `torch.compile` backend makes of a function to the function itself."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

from hpex_hidet import compiler
from hpex_hidet.compiler._rewrite import rewrite


def rewritten(function, inner="eager", options=None, **settings):
    """Compiled with our patterns, but with a quicker compiler than Inductor behind them."""

    def backend(module, inputs):
        rewrite(module, options or {})
        return torch._dynamo.lookup_backend(inner)(module, inputs)

    torch.compiler.reset()
    compiler.report(clear=True)
    return torch.compile(function, backend=backend, **{"fullgraph": True, **settings})


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def _outcome(function, arguments, widen=False):
    """The results, and then the arguments' gradients."""

    def copy(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        dtype = torch.float64 if widen and argument.is_floating_point() else argument.dtype
        return argument.detach().to(dtype, copy=True).requires_grad_(argument.requires_grad)

    arguments = [copy(argument) for argument in arguments]
    results = tree_leaves(function(*arguments))
    leaves = [one for one in arguments if isinstance(one, torch.Tensor) and one.requires_grad]
    outputs = [result for result in results if result.requires_grad]
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(one.shape, generator=generator).bfloat16().to(one.dtype) for one in outputs]
    return results, torch.autograd.grad(outputs, leaves, grads, materialize_grads=True) if outputs else ()


def _layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _largest(tensor):
    return tensor.nan_to_num().abs().max().item() if tensor.numel() else 0.0


def assert_agrees(compiled, function, *arguments, autocast=False):
    """Against float64, it may err twice as much as eager PyTorch does, plus a few roundings of the largest value."""
    exact = _outcome(function, arguments, widen=True)
    with torch.autocast("cpu") if autocast else contextlib.nullcontext():
        ours, eager = _outcome(compiled, arguments), _outcome(function, arguments)
    assert [*map(_layout, ours[0])] == [*map(_layout, eager[0])]
    given = [one for one in (*arguments, *eager[0]) if isinstance(one, torch.Tensor) and one.is_floating_point()]
    rounding = max(torch.finfo(dtype).eps for dtype in [one.dtype for one in given] + [torch.bfloat16] * autocast)
    for got, plain, wanted in zip(*map(tree_leaves, (ours, eager, exact)), strict=True):
        assert (got.shape, got.dtype, got.requires_grad) == (plain.shape, plain.dtype, plain.requires_grad)
        assert torch.equal(got.isnan(), plain.isnan())
        # A gradient that cancels to 0 has the errors of its terms.
        scale = size if (size := _largest(wanted)) > 1e-9 else sum(map(_largest, tree_leaves(exact)))
        assert _largest(got - wanted) <= 2 * _largest(plain - wanted) + (2 * rounding + 1e-6) * scale


def replaced_in(function, *arguments, autocast=False, **settings):
    """Checks values, strides and gradients, and counts what was replaced by kind."""
    assert_agrees(rewritten(function, **settings), function, *arguments, autocast=autocast)
    return dict(compiler.report().replaced)
