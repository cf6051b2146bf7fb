"""Registers ops with torch."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from hpex_hidet._ops import fallback, first_use, shortcuts
from hpex_hidet._ops.autograd import for_plain_tensors, tracks_gradient
from hpex_hidet._ops.bypass import Guard, is_direct, is_watched
from hpex_hidet._ops.family import Family, Named
from hpex_hidet._ops.shortcuts import (
    DECLINED,
    Launch,
    Shortcut,
    geometry,
    growing_geometry,
    is_dense_at_any_length,
    jagged_geometry,
)
from hpex_hidet._runtime import events, plans, recording
from hpex_hidet._runtime.admission import ExaminedBy, Unserved
from hpex_hidet._runtime.device import CudaDevice, Device

__all__ = ["Launch", "Op", "define", "definitions", "differentiate_with", "implement", "register"]

_LIBRARY = torch.library.Library("hpex_hidet", "DEF")
_PLAIN_KEYS = torch.DispatchKey.CPU, torch.DispatchKey.CUDA
_implementations: dict[Callable[..., Any], Callable[..., Any]] = {}
_MOST_GUARDS = 4
_get_threads, _is_grad_enabled = torch.get_num_threads, torch.is_grad_enabled
_is_deterministic = torch._C._get_deterministic_algorithms

definitions: dict[str, "Op"] = {}
"""By the op's name, for the tuner to make a recorded call again."""


Substitute = Callable[..., Callable[..., Any] | None]
"""From a call that needs a gradient, to what takes such calls in place of the op's Function, if anything does."""


def _no_substitute(*arguments: Any) -> None:
    return None


class Op:
    """Calling it is the same as calling `registered`, the op in torch's dispatcher. `define` describes its parts."""

    registered: Callable[..., Any]
    with_gradient: Callable[..., Any] | None = None
    """From `differentiate_with`: where a call with a gradient goes when it may skip the dispatcher."""
    instead: Substitute

    def __init__(
        self,
        schema: str,
        allocate: Callable[..., Any],
        run: Callable[..., Launch | Shortcut | None],
        reference: Callable[..., Any],
        family: Family,
        stock: Callable[..., Any],
        jagged: Collection[str],
        growing: Mapping[str, int],
    ) -> None:
        self.name, self.allocate, self._run, self.reference = schema.partition("(")[0], allocate, run, reference
        self.family, self.stock, parameters = family, stock, torch._C.parse_schema(schema).arguments
        self._names = [parameter.name for parameter in parameters]
        self._written = [parameter.name for parameter in parameters if parameter.is_write]
        self._tensor_count = sum(str(parameter.type) in ("Tensor", "Optional[Tensor]") for parameter in parameters)
        self._jagged = [position for position, parameter in enumerate(parameters) if parameter.name in jagged]
        self._growing = {position: growing[one.name] for position, one in enumerate(parameters) if one.name in growing}
        self._free_axes = dict.fromkeys(self._jagged, -1) | self._growing
        self._fixed_tensors = [position for position in range(self._tensor_count) if position not in self._free_axes]
        self._settings = slice(self._tensor_count, len(parameters) - (len(parameters) - 1 in self._jagged))
        self._has_had_shortcut = False  # many ops never do, and need not look for one

    def __repr__(self) -> str:
        return str(self.registered)

    def __reduce__(self) -> tuple[Any, ...]:
        return _defined, (self.name,)

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling() or not (self._has_had_shortcut or self.with_gradient) or is_watched():
            return self.registered(*arguments)
        try:
            # With a guard, this tells as much as `_key` does. The first shape only keeps the list of guards short.
            modes = _get_threads(), _is_deterministic(), _is_grad_enabled()
            outline = self, modes, arguments[0].shape, arguments[self._settings], *map(type, arguments)
            guards = plans.shortcuts.get(outline, ())
        except (AttributeError, RuntimeError, TypeError):  # not a dense tensor, or a symbolic size
            return self.registered(*arguments)
        for guard in guards:
            if guard.accepts(arguments) and (result := guard.shortcut(*arguments)) is not DECLINED:
                return result
        if not (shortcut := self._past_dispatcher(arguments)) or (result := shortcut(*arguments)) is DECLINED:
            return self.registered(*arguments)
        if Guard.can_accept(arguments):
            plans.keep(outline, (Guard(arguments, self._free_axes, shortcut), *guards)[:_MOST_GUARDS])
        return result

    def _past_dispatcher(self, arguments: tuple[Any, ...]) -> Shortcut | None:
        """Where the dispatcher would send the call, if that is known and all that it would do."""
        if tracks_gradient(*arguments):
            is_known = self.with_gradient and is_direct(arguments, has_gradient=True)
            return (self.instead(*arguments) or self.with_gradient) if is_known else None
        if self._has_had_shortcut and is_direct(arguments, has_gradient=False):
            return plans.shortcuts.get(self._key(arguments))
        return None

    def _key(self, arguments: tuple[Any, ...]) -> Hashable:
        fixed = [geometry(arguments[position]) for position in self._fixed_tensors]
        jagged = [jagged_geometry(arguments[position]) for position in self._jagged]
        growing = [growing_geometry(arguments[position], axis) for position, axis in self._growing.items()]
        return self, _get_threads(), _is_deterministic(), arguments[self._settings], *fixed, *jagged, *growing

    def implementation(self, *arguments: Any) -> Any:
        key = self._key(arguments) if self._has_had_shortcut else None
        if (shortcut := plans.shortcuts.get(key)) and (result := shortcut(*arguments)) is not DECLINED:
            return result
        outputs = self.allocate(*arguments)
        try:
            done = self._fill_by_kernels(outputs, arguments)
        except Unserved as reason:
            fallback.report(events.FellBack(self.name, str(reason)))
        else:
            # A recording must see every call, so it leaves no shortcut.
            if not recording.listeners and (shortcut := self._shortcut_from(done, arguments, outputs)):
                self._has_had_shortcut = True
                plans.keep(key or self._key(arguments), shortcut)
            return outputs
        fallback.copy_results(outputs, self.stock(*arguments))
        return outputs

    def _fill_by_kernels(self, outputs: Any, arguments: tuple[Any, ...]) -> Launch | Shortcut | None:
        if isinstance(device := self.device_for(arguments), str):
            raise Unserved(device)
        with ExaminedBy(self._examine, arguments):
            if not recording.listeners:
                return self.fill(device, outputs, *arguments)
            with recording.coming_from(recording.OpCall(self.name, arguments)):
                return self.fill(device, outputs, *arguments)

    def _examine(self, arguments: tuple[Any, ...], build: events.Build, device: CudaDevice) -> None:
        first_use.examine(self, dict(zip(self._names, arguments, strict=True)), arguments[0].device, build, device)

    def _results(self, outputs: Any, call: Named) -> list[Tensor]:
        return [*tree_leaves([] if outputs is None else outputs), *(call[name] for name in self._written)]

    def results_on(self, device: Device, call: Named) -> list[Tensor]:
        self.fill(device, outputs := self.allocate(*call.values()), *call.values())
        return self._results(outputs, call)

    def results_by_reference(self, call: Named) -> list[Tensor]:
        return self._results(self.reference(*call.values()), call)

    def fill(self, device: Device, outputs: Any, *arguments: Any) -> Launch | Shortcut | None:
        done = self._run(device, outputs, *arguments)
        if isinstance(done, Launch):
            done.start()
        return done

    def device_for(self, arguments: tuple[Any, ...]) -> Device | str:
        """Or the reason why there is none."""
        tensors, others = arguments[: self._tensor_count], arguments[self._tensor_count :]
        dtypes = *(tensor.dtype for tensor in tensors if tensor is not None), *others
        if any(dtype is torch.float64 for dtype in dtypes):
            return fallback.NO_FLOAT64
        return fallback.device_for(self.family.name, arguments[0].device)

    def _shortcut_from(self, done: Launch | Shortcut | None, arguments: Sequence[Any], outputs: Any) -> Shortcut | None:
        if not all(is_dense_at_any_length(arguments[position]) for position in self._jagged):
            return None
        if not isinstance(done, Launch):
            return done
        assert done.regrow or not self._growing, "nothing would check the lengths"
        return shortcuts.repeating(done, arguments, self._tensor_count, outputs)


def _defined(name: str) -> Op:
    fallback.import_every_op()
    return definitions[name]


def define(
    schema: str,
    allocate: Callable[..., Any],
    run: Callable[..., Launch | Shortcut | None],
    reference: Callable[..., Any],
    family: Family,
    stock: Callable[..., Any] | None = None,
    dynamic_fake: Callable[..., Any] | None = None,
    jagged: Collection[str] = (),
    growing: Mapping[str, int] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Op:
    """Registers an op whose tensors come first in its schema, and returns it.

    `allocate(*arguments)` checks them and returns the empty output or outputs, so it is also the op's fake.
    `run(device, outputs, *arguments)` fills them. `reference(*arguments)` is the op's definition. It stands in where no
    kernel serves, unless torch has a faster way, `stock(*arguments)`.
    An output whose size depends on the data is allocated empty and resized by `run`. Its op needs a `dynamic_fake`.
    Lists of tensors come after the single ones, and `allocate` must hold them to the first one's dtype and device.

    `run` may return a `Launch`, or a `Shortcut` of its own once it has done the work. Later calls with the same
    geometries and other arguments then skip `allocate` and `run`. `jagged` names vectors that may have any length in
    those calls, and perhaps a last argument that is such a length. The op's own shortcut must read and check them.
    It gets only dense ones. `growing` has, by a tensor's name, an axis that may have any length in those calls, counted
    from the end. Its outer strides may change too, the outputs' shapes may not, and the `Launch` needs a `regrow`.
    """
    op = Op(schema, allocate, run, reference, family, stock or reference, jagged, growing or {})
    tags = (*tags, torch.Tag.dynamic_output_shape) if dynamic_fake else tags
    op.registered = register(schema, op.implementation, dynamic_fake or allocate, tags)
    definitions[op.name] = op
    fallback.families.add(family.name)
    return op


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


def differentiate_with(
    apply: Callable[..., Any], op: Any, library: torch.library.Library = _LIBRARY, instead: Substitute = _no_substitute
) -> None:
    """Sends the op through the `apply` of a Function with the same arguments whenever a gradient can flow.

    So it keeps its gradient wherever it ends up: under `vmap`, or in a traced or exported graph.
    """
    if isinstance(op, Op):
        op.with_gradient, op.instead, op = for_plain_tensors(apply), instead, op.registered
    implementation, is_plain = _implementations[op], dict[int, bool]()

    def autograd_kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if tracks_gradient(*arguments):
            return (instead(*arguments) or apply)(*arguments)
        if (bits := keys.raw_repr()) not in is_plain:
            is_plain[bits] = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _PLAIN_KEYS
        if is_plain[bits]:  # the dispatcher would take several microseconds to get there
            return implementation(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
