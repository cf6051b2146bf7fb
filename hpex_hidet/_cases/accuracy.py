"""Compares a sample, and its gradients, with its reference in float64."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import Inputs, Sample, differentiable_part, tensors_of
from hpex_hidet._ops._core.comparison import Comparison, compare, compare_exactly


@contextmanager
def deterministic_mode(is_on: bool) -> Iterator[None]:
    # The public switch also imports Inductor to set its flag, which takes seconds.
    previous = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_on, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(previous[0], warn_only=previous[1])


def outputs_start_as_nan() -> AbstractContextManager[None]:
    """In deterministic mode `torch.empty` fills with NaN, so an element that a kernel never wrote cannot pass."""
    return deterministic_mode(True)


def _results(
    function: Callable[..., Any], arguments: Sequence[Any], gradients: Sequence[int], grad: Tensor | None
) -> list[Tensor]:
    leaves = [value.detach().requires_grad_() if i in gradients else value for i, value in enumerate(arguments)]
    outputs = tensors_of(function(*leaves))
    if gradients and grad is not None:
        output = differentiable_part(outputs)
        outputs += torch.autograd.grad(output, [leaves[i] for i in gradients], grad.to(output.dtype))
    return [output.detach() for output in outputs]


def _in_float64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def measure(sample: Sample, inputs: Inputs, grad: Tensor | None = None, atomics: bool = False) -> list[Comparison]:
    """Each output and each gradient. `grad` is the output's gradient, and is random by default.

    Outputs start as NaN, which takes deterministic mode. With `atomics` they do not, and kernels may use those.
    """
    arguments = sample.arguments(inputs)
    if sample.gradients and grad is None:
        output = differentiable_part(sample.reference(*arguments))
        grad = inputs.normal(*output.shape, dtype=output.dtype)
    with deterministic_mode(False) if atomics else outputs_start_as_nan():
        ours = _results(sample.function, arguments, sample.gradients, grad)
    plain = _results(sample.reference, arguments, sample.gradients, grad)
    exact = _results(sample.reference, [_in_float64(value) for value in arguments], sample.gradients, grad)
    outputs = len(plain) - len(sample.gradients)
    names = [f"output {number}" if outputs > 1 else "output" for number in range(outputs)]
    names += [f"gradient of argument {position}" for position in sample.gradients]
    return [
        compare_exactly(*results[:3]) if sample.is_exact and number < outputs else compare(*results, sample.slack)
        for number, results in enumerate(zip(names, ours, plain, exact, strict=True))
    ]
