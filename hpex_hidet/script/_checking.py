"""Compares a kernel with a reference in plain PyTorch."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.comparison import Comparison
from hpex_hidet.script._launching import Launcher
from hpex_hidet.tuning._users import Expected, spoil


class Agreement:
    """What `check` found: for each output, its largest error and the error that it was allowed."""

    def __init__(self, name: str, target: str, comparisons: Sequence[Comparison]) -> None:
        self._text = f"{name} agrees with its reference on {target} ({'; '.join(map(str, comparisons))})"
        self.errors = {comparison.name: comparison.error for comparison in comparisons}

    def __repr__(self) -> str:
        return self._text


def _in_float64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _results(reference: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    with torch.no_grad():
        results = reference(*(value.clone() if isinstance(value, Tensor) else value for value in args), **kwargs)
    return list(results) if isinstance(results, tuple | list) else [results]


def run_reference(reference: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each result in the arguments' own dtypes, and in float64."""
    plain = _results(reference, args, kwargs)
    try:
        return list(zip(plain, _results(reference, list(map(_in_float64, args)), kwargs), strict=True))
    except RuntimeError:  # it closes over tensors of the narrower dtype
        return list(zip(plain, plain, strict=True))


def _arguments_for(reference: Callable[..., Any], launcher: Launcher) -> tuple[list[Any], dict[str, Any]]:
    """The kernel's inputs. A reference that needs more also gets the tensors that are updated in place."""
    parameters, arguments = launcher.variant.body.signature.parameters, launcher.arguments
    arguments = {name: value for name, value in arguments.items() if name not in launcher.scratch}
    positional = [name for name in arguments if parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY]
    choices = [
        [arguments[name] for name in positional if name not in left_out]
        for left_out in (launcher.outputs, launcher.blank_outputs)
    ]
    try:
        signature = inspect.signature(reference)
    except ValueError:  # torch's own functions have none
        return next((args for args in choices if any(isinstance(value, Tensor) for value in args)), choices[0]), {}
    kwargs = {name: arguments[name] for name in arguments.keys() - positional if name in signature.parameters}
    for args in choices:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return args, kwargs
    inputs = ", ".join(name for name in positional if name not in launcher.outputs)
    raise TypeError(f"reference must take the kernel's inputs, ({inputs}), got a function of {signature}")


def answers(reference: Callable[..., Any], launcher: Launcher) -> list[Expected]:
    results, names = run_reference(reference, *_arguments_for(reference, launcher)), launcher.outputs
    if len(results) != len(names) or not all(isinstance(plain, Tensor) for plain, _ in results):
        found = ", ".join(type(plain).__name__ for plain, _ in results)
        raise TypeError(f"reference must return a tensor for each that is written, ({', '.join(names)}), got ({found})")
    expected = []
    for name, (plain, exact) in zip(names, results, strict=True):
        if plain.shape != (output := launcher.call.tensors[name]).shape:
            raise AssertionError(f"{name} has shape {list(output.shape)}, and the reference gives {list(plain.shape)}")
        if plain.is_floating_point() and not output.is_floating_point():
            raise AssertionError(f"{name} has dtype {output.dtype}, and the reference gives {plain.dtype}")
        expected.append(Expected(name, plain.to(output), exact.to(output.device, torch.float64)))
    return expected


def _worst_element(ours: Tensor, expected: Expected) -> str:
    ours, right = ours.double(), expected.plain.double()
    gaps = (ours - right).abs().nan_to_num(torch.inf).masked_fill((ours == right) | (ours.isnan() & right.isnan()), 0)
    index = tuple(int(axis) for axis in torch.unravel_index(gaps.argmax(), gaps.shape))
    hint = ", so perhaps it was never written" if ours[index].isnan() else ""
    return f"{expected.name}{list(index)} is {ours[index]:.8g} and should be {right[index]:.8g}{hint}"


def check(launcher: Launcher, reference: Callable[..., Any], tolerance: float) -> Agreement:
    """The program that looks for races goes first. It is compiled differently, so the plain one must agree too."""
    plan, name, target = launcher.plan(), launcher.variant.kernel.name, launcher.device.target
    expected = None
    for program in launcher.checked(plan), plan:
        scratch = launcher.on_copies()
        spoil(scratch.call.tensors[output] for output in scratch.blank_outputs)
        scratch.launch(program)
        expected = expected or answers(reference, launcher)
        comparisons = [right.compare(scratch.call.tensors[right.name], tolerance) for right in expected]
        for right, comparison in zip(expected, comparisons, strict=True):
            if not comparison.passed:
                worst = _worst_element(scratch.call.tensors[right.name], right)
                raise AssertionError(f"{name} differs from its reference on {target}: {worst} ({comparison})")
    return Agreement(name, str(target), comparisons)
