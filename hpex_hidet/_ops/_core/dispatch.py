"""Registers implementations and gradients with torch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpex_hidet._ops._core.autograd import tracks_gradient

Implementation = Callable[..., Any]

_LIBRARY = torch.library.Library("hpex_hidet", "DEF")
_PLAIN_KEYS = torch.DispatchKey.CPU, torch.DispatchKey.CUDA
_implementations: dict[Any, Implementation] = {}


def register(schema: str, implementation: Implementation, fake: Implementation, tags: Sequence[torch.Tag] = ()) -> Any:
    _LIBRARY.define(schema, tags=tags)
    return implement(_LIBRARY, schema.partition("(")[0], implementation, fake)


def register_composite(schema: str, implementation: Implementation) -> Any:
    """Dynamo takes such an op whole, and the tracers after it see the ops that it calls."""
    _LIBRARY.define(schema)
    _LIBRARY.impl(name := schema.partition("(")[0], implementation, "CompositeImplicitAutograd")
    return getattr(torch.ops.hpex_hidet, name).default


def implement(library: torch.library.Library, name: str, implementation: Implementation, fake: Implementation) -> Any:
    library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    op = getattr(getattr(torch.ops, library.ns), name).default
    _implementations[op] = implementation
    return op


def differentiate_with(apply: Implementation, op: Any, library: torch.library.Library = _LIBRARY) -> None:
    """Sends the op through the `apply` of a Function with the same arguments whenever a gradient can flow.

    So it keeps its gradient wherever it ends up: under `vmap`, or in a traced or exported graph.
    """
    implementation, is_plain = _implementations[op], dict[int, bool]()

    def autograd_kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if tracks_gradient(*arguments):
            return apply(*arguments)
        if (bits := keys.raw_repr()) not in is_plain:
            is_plain[bits] = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _PLAIN_KEYS
        if is_plain[bits]:  # the dispatcher would take several microseconds to get there
            return implementation(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
