"""Registers ops with torch."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops.autograd import tracks_gradient
from hpex_hidet._runtime import events, plans, recording, settings
from hpex_hidet._runtime.device import Memory
from hpex_hidet._runtime.plans import Plan

_LIBRARY = torch.library.Library("hpex_hidet", "DEF")
_PLAIN_KEYS = torch.DispatchKey.CPU, torch.DispatchKey.CUDA
_warned: set[events.FellBack] = set()
_implementations: dict[Callable[..., Any], Callable[..., Any]] = {}


class Launch(NamedTuple):
    """What `run` may return, in place of making it, when one launch is all that the op does.

    If it takes only the op's own tensors, its one output and `scratch`, a later call with the same shapes, strides and
    other arguments skips `allocate` and `run`, which take longer than a small kernel. So it does for a list of outputs,
    which can have none of the optional fields.
    """

    plan: Plan[Any]
    tensors: Sequence[Memory]
    scalars: Sequence[float]
    scratch: Tensor | None = None
    recheck: Callable[..., None] | None = None
    """Given the op's tensors before each such later call, to check the values that `run` did."""
    on_fault: Callable[..., None] | None = None
    """Given the op's tensors whenever the kernel has set `scratch`, which is then one flag, to raise the error."""

    def start(self) -> None:
        self.plan.launch(self.tensors, self.scalars)


class Definition(NamedTuple):
    allocate: Callable[..., Any]
    run: Callable[..., Launch | None]
    reference: Callable[..., Any]


definitions: dict[str, Definition] = {}
"""By the op's name, for the tuner to make a recorded call again."""


def define(
    schema: str,
    allocate: Callable[..., Any],
    run: Callable[..., Launch | None],
    reference: Callable[..., Any],
    dynamic_fake: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers an op whose tensors come first in its schema, and returns it.

    `allocate(*arguments)` checks them and returns the empty output or outputs, so it is also the op's fake.
    `run(device, outputs, *arguments)` fills them. `reference(*arguments)` stands in where there is no kernel.
    An output whose size depends on the data is allocated empty and resized by `run`. Its op needs a `dynamic_fake`.
    Lists of tensors come after the single ones, and `allocate` must hold them to the first one's dtype and device.
    """
    name, _, rest = schema.partition("(")
    parameters = rest.partition("->")[0]
    list_count = parameters.count("Tensor[]")
    tensor_count = parameters.count("Tensor") - list_count
    definitions[name] = Definition(allocate, run, reference)

    def implementation(*arguments: Any) -> Any:
        tensors = arguments[:tensor_count]
        key = name, arguments[tensor_count:], torch.get_num_threads(), *map(_geometry, tensors)
        if shortcut := plans.shortcuts.get(key):
            return shortcut(tensors)
        return long_way(*arguments, key=key)

    def long_way(*arguments: Any, key: Hashable = None) -> Any:
        tensors = arguments[:tensor_count]
        outputs, device = allocate(*arguments), plans.device_for(arguments[0].device)
        dtypes = *(tensor.dtype for tensor in tensors if tensor is not None), *arguments[tensor_count:]
        if any(dtype is torch.float64 for dtype in dtypes):
            device = "there are no float64 kernels"
        if isinstance(device, str):
            report(events.FellBack(name, device))
            copy_results(outputs, reference(*arguments))
            return outputs
        if recording.listeners:
            with recording.coming_from(recording.OpCall(name, arguments)):
                launch = run(device, outputs, *arguments)
        else:
            launch = run(device, outputs, *arguments)
        if launch:
            launch.start()
            if launch.on_fault and launch.scratch:
                launch.on_fault(*tensors)
            if key and (shortcut := _shortcut(launch, tensors, outputs)):
                plans.keep(key, launch.plan, shortcut, partial(_call_with, implementation, arguments[tensor_count:]))
        return outputs

    if dynamic_fake:  # a shortcut would fix the output's size
        return register(schema, long_way, dynamic_fake, tags=(torch.Tag.dynamic_output_shape,))
    return register(schema, long_way if list_count else implementation, fake=allocate)


def register(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> Callable[..., Any]:
    _LIBRARY.define(schema, tags=tags)
    return implement(_LIBRARY, schema.partition("(")[0], implementation, fake)


def implement(
    library: torch.library.Library, name: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    op: Callable[..., Any] = getattr(getattr(torch.ops, library.ns), name).default
    _implementations[op] = implementation
    return op


def differentiate_with(apply: Callable[..., Any], op: Any, library: torch.library.Library = _LIBRARY) -> None:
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


def _geometry(tensor: Tensor | None) -> tuple[Hashable, ...]:
    if tensor is None:
        return ()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _allocator(tensor: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _call_with(implementation: Callable[..., Any], others: Sequence[Any], tensors: Sequence[Tensor | None]) -> Any:
    return implementation(*tensors, *others)


def _shortcut(launch: Launch, tensors: Sequence[Tensor | None], output: Any) -> Callable[..., Any] | None:
    outputs = output if isinstance(output, list) else [output]
    known = [id(tensor) for tensor in (*tensors, *outputs, launch.scratch, None)]
    # Where one tensor came twice, there is no telling which argument the launch meant.
    if not all(tensor is None or known.count(id(tensor)) == 1 for tensor in launch.tensors):
        return None
    pick = itemgetter(*(known.index(id(tensor)) for tensor in launch.tensors))
    if isinstance(output, list):
        return partial(_launch_for_list, launch.plan, launch.scalars, pick, [*map(_allocator, output)])
    plan, scalars, new_output = launch.plan, launch.scalars, _allocator(output)
    new_scratch = None if launch.scratch is None else _allocator(launch.scratch)

    is_like_first = _geometry(output)[:4] == _geometry(tensors[0])[:4]

    def shortcut(tensors: Sequence[Any]) -> Tensor:
        output = torch.empty_like(tensors[0]) if is_like_first else new_output()  # fewer arguments parse sooner
        plan.launch(pick((*tensors, output, new_scratch and new_scratch(), None)), scalars)
        return output

    def watched(on_fault: Callable[..., None], tensors: Sequence[Any]) -> Tensor:
        output, is_bad = new_output(), new_scratch and new_scratch()
        plan.launch(pick((*tensors, output, is_bad, None)), scalars)
        if is_bad:
            on_fault(*tensors)
        return output

    call = partial(watched, launch.on_fault) if launch.on_fault else shortcut
    return partial(_rechecked, launch.recheck, call) if launch.recheck else call


def _launch_for_list(
    plan: Plan[Any], scalars: Sequence[float], pick: Any, allocators: Sequence[Any], tensors: Sequence[Any]
) -> list[Tensor]:
    outputs = [allocate() for allocate in allocators]
    plan.launch(pick((*tensors, *outputs, None, None)), scalars)
    return outputs


def _rechecked(recheck: Callable[..., None], shortcut: Callable[..., Tensor], tensors: Sequence[Any]) -> Tensor:
    recheck(*tensors)
    return shortcut(tensors)


def report(fallback: events.FellBack) -> None:
    if settings.strict():
        raise RuntimeError(f"{fallback.op} would run in plain PyTorch, as {fallback.reason}; HPEX_HIDET_STRICT is set")
    events.publish(fallback)
    if fallback not in _warned:
        _warned.add(fallback)
        warnings.warn(f"hpex_hidet runs {fallback.op} in plain PyTorch, as {fallback.reason}", stacklevel=1)


def copy_results(outputs: Any, results: Any) -> None:
    if outputs is None:  # the reference has changed its arguments in place
        return
    if isinstance(outputs, Tensor):
        outputs, results = [outputs], [results]
    for output, result in zip(outputs, results, strict=True):
        (output if output.numel() else output.resize_(result.shape)).copy_(result)
