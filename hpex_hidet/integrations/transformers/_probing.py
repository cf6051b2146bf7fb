"""Finds out what a module computes, by running its own `forward` on a few numbers.

A probe runs on a stand-in with random weights on the CPU, so it does not matter where the real ones are, and it runs
none of our kernels.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_SETTINGS = (bool, int, float, str, tuple, type(None), torch.dtype)
_CONTAINERS = (list, dict, set)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever modes the caller has, and with no trace in them."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def numbers(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def stand_in(module: nn.Module, dtype: torch.dtype = torch.float32, **attributes: Any) -> Any:
    twin = object.__new__(type(module))
    named = enumerate(module._parameters.items(), 1)
    weights = {name: p if p is None else numbers(*p.shape, seed=seed).to(dtype) for seed, (name, p) in named}
    own = {name: copy.copy(value) if isinstance(value, _CONTAINERS) else value for name, value in vars(module).items()}
    vars(twin).update(own | attributes, _parameters=weights)
    return twin


def changes_itself(module: nn.Module, x: Tensor) -> bool:
    """As one does that keeps statistics of its inputs."""

    def state(twin: nn.Module) -> dict[str, tuple[int, int]]:
        return {name: (id(v), len(v) if isinstance(v, _CONTAINERS) else 0) for name, v in vars(twin).items()}

    def changes(twin: nn.Module) -> bool:
        before = state(twin)
        outcome(type(twin).forward, twin, x)
        return state(twin) != before

    return any(changes(stand_in(module, training=training)) for training in (False, True))


def outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    """None if it does not take such arguments, or changes them."""
    copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
    try:
        result = function(*copies)
    except Exception:
        return None
    pairs = zip(arguments, copies, strict=True)
    return result if all(torch.equal(a, b) for a, b in pairs if isinstance(a, Tensor)) else None


def agree(found: Any, expected: Tensor, tolerance: float = 2e-5) -> bool:
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    allowed = tolerance * (expected.abs() + expected.abs().median())
    return bool(((found.double() - expected).abs() <= allowed).all())


def have_equal_gradients(own: Callable[[], Any], ours: Callable[[], Any], inputs: list[Tensor]) -> bool:
    """A `detach`, or a Function of the module's own, changes the gradient and not the values."""

    def gradients(function: Callable[[], Any]) -> tuple[Tensor, ...]:
        results = tree_leaves(function())
        total: Any = sum((result * numbers(*result.shape, seed=9)).sum() for result in results)
        return torch.autograd.grad(total, inputs, materialize_grads=True)

    with torch.enable_grad():
        for tensor in inputs:
            tensor.requires_grad_()
        try:
            return all(agree(a, b, 1e-4) for a, b in zip(gradients(own), gradients(ours), strict=True))
        except RuntimeError:  # it has none
            return False


def required_parameters(function: Callable[..., Any]) -> list[str]:
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.default is one.empty and one.kind not in variadic]


def is_leaf_of_one_input(module: nn.Module) -> bool:
    has_only_weights = not module._modules and not module._buffers
    return has_only_weights and len(required_parameters(type(module).forward)) == 2


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, _SETTINGS) and name != "training"}


def once_for_its_like(examine: Callable[[Any], Any]) -> Callable[[nn.Module], Any]:
    """A model has the same module in each layer. This examines only the first."""
    findings: dict[tuple[Any, ...], Any] = {}
    usual = vars(nn.Module())

    def examine_once(module: nn.Module) -> Any:
        shapes = [(name, p is None or tuple(p.shape)) for name, p in module._parameters.items()]
        own = {name: value for name, value in vars(module).items() if name not in usual}
        key = type(module), type(module).forward, repr(shapes), repr(settings_of(module))
        holds_objects = len(own) > len(settings_of(module).keys() - usual.keys())  # which may differ inside
        if holds_objects or key not in findings:
            with undisturbed():
                findings[key] = examine(module)
        return findings[key]

    return examine_once
