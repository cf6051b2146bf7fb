"""Registers ops with torch."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._runtime import events, plans, settings
from hpex_hidet._runtime.plans import Plan

_LIBRARY = torch.library.Library("hpex_hidet", "DEF")
_MOST_SHORTCUTS = 4096
_warned: set[events.FellBack] = set()


class Launch(NamedTuple):
    """What `run` may return, in place of making it, when one launch is all that the op does.

    If it takes only the op's own tensors, its one output and `scratch`, a later call with the same shapes, strides and
    other arguments skips `allocate` and `run`, which take longer than a small kernel.
    """

    plan: Plan[Any]
    tensors: Sequence[Tensor | None]
    scalars: Sequence[float]
    scratch: Tensor | None = None

    def start(self) -> None:
        self.plan.launch(self.tensors, self.scalars)


def define(
    schema: str, allocate: Callable[..., Any], run: Callable[..., Launch | None], reference: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers an op whose tensors come first in its schema, and returns it.

    `allocate(*arguments)` checks them and returns the empty output or outputs, so it is also the op's fake.
    `run(device, outputs, *arguments)` fills them. `reference(*arguments)` stands in where there is no kernel.
    """
    name, _, rest = schema.partition("(")
    tensor_count = rest.partition("->")[0].count("Tensor")

    def implementation(*arguments: Any) -> Any:
        tensors = arguments[:tensor_count]
        key = name, arguments[tensor_count:], torch.get_num_threads(), *map(_geometry, tensors)
        if shortcut := plans.shortcuts.get(key):
            return shortcut(tensors)

        outputs, device = allocate(*arguments), plans.device_for(arguments[0].device)
        if any(tensor is not None and tensor.dtype is torch.float64 for tensor in tensors):
            device = "there are no float64 kernels"
        if isinstance(device, str):
            report(events.FellBack(name, device))
            _copy_results(outputs, reference(*arguments))
        elif launch := run(device, outputs, *arguments):
            launch.start()
            _remember(key, launch, tensors, outputs)
        return outputs

    _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hpex_hidet::{name}", allocate, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.hpex_hidet, name).default
    return op


def _geometry(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _allocator(tensor: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _remember(key: Hashable, launch: Launch, tensors: Sequence[Tensor | None], output: Any) -> None:
    known = [id(tensor) for tensor in (*tensors, output, launch.scratch, None)]
    # Where one tensor came twice, there is no telling which argument the launch meant.
    if not all(tensor is None or known.count(id(tensor)) == 1 for tensor in launch.tensors):
        return
    pick = itemgetter(*(known.index(id(tensor)) for tensor in launch.tensors))
    plan, scalars, new_output = launch.plan, launch.scalars, _allocator(output)
    new_scratch = None if launch.scratch is None else _allocator(launch.scratch)

    def shortcut(tensors: Sequence[Tensor | None]) -> Tensor:
        output = new_output()
        plan.launch(pick((*tensors, output, new_scratch and new_scratch(), None)), scalars)
        return output

    if len(plans.shortcuts) >= _MOST_SHORTCUTS:
        plans.shortcuts.clear()
    plans.shortcuts[key] = shortcut


def report(fallback: events.FellBack) -> None:
    if settings.strict():
        raise RuntimeError(f"{fallback.op} would run in plain PyTorch, as {fallback.reason}; HPEX_HIDET_STRICT is set")
    events.publish(fallback)
    if fallback not in _warned:
        _warned.add(fallback)
        warnings.warn(f"hpex_hidet runs {fallback.op} in plain PyTorch, as {fallback.reason}", stacklevel=1)


def _copy_results(outputs: Any, results: Any) -> None:
    if isinstance(outputs, Tensor):
        outputs, results = [outputs], [results]
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
