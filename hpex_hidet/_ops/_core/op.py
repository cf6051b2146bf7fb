"""An op, and the path of a call from top to bottom.

A call goes through torch's dispatcher to `_implementation`, which has the op check, allocate and launch. Each of those
takes longer than a small kernel. So a call like an earlier one takes its shortcut, from as high up as it may.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from hpex_hidet._ops._core import catalog, dispatch, fallback, first_use, memory
from hpex_hidet._ops._core.arguments import Arguments, Written, schema_type
from hpex_hidet._ops._core.autograd import ForwardOnly, for_plain_tensors
from hpex_hidet._ops._core.bypass import Bypass, is_watched
from hpex_hidet._ops._core.family import Family, Named
from hpex_hidet._ops._core.replay import OpReplay
from hpex_hidet._ops._core.shortcuts import DECLINED, Repeat, Shortcut, Shortcuts
from hpex_hidet._runtime import events, recording
from hpex_hidet._runtime.admission import ExaminedBy, Unserved
from hpex_hidet._runtime.device import CudaDevice, Device

Call = TypeVar("Call", bound=Arguments)


class Op(Generic[Call]):
    """Making one registers it as `torch.ops.hpex_hidet.<name>`. Call it with the fields of `arguments`, in order.

    `allocate(call)` checks the call and returns its empty output or outputs, so it is also the op's fake. Its return
    annotation ends the schema. It must hold any lists of tensors to the first tensor's dtype and device.
    `run(device, outputs, call)` launches the kernels that fill them.
    `reference(*call)` is the op's definition. It stands in where no kernel serves, unless there is a `stock(call)`.
    An output whose size depends on the data is allocated empty and resized by `run`. Its op needs a `dynamic_fake`.

    `run` may return a `Repeat` or a `Shortcut` for later calls with the same geometries and other arguments.
    `Shortcuts` describes `jagged` and `growing`, which let some lengths differ in those.
    """

    replay = OpReplay

    def __init__(
        self,
        name: str,
        arguments: type[Call],
        allocate: Callable[[Call], Any],
        run: Callable[[Device, Any, Call], Repeat | Shortcut | None],
        reference: Callable[..., Any],
        family: Family,
        stock: Callable[[Call], Any] | None = None,
        dynamic_fake: Callable[[Call], Any] | None = None,
        jagged: Collection[str] = (),
        growing: Mapping[str, int] | None = None,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self.name, self.arguments, self.family = name, arguments, family
        self.allocate, self.run, self.reference = allocate, run, reference
        self.stock = stock or (lambda call: reference(*call))
        types, fake = arguments.types(), dynamic_fake or allocate
        self.written = [name for name, kind in types.items() if kind is Written]
        self.words = {word for kind in types.values() if get_origin(kind) is Literal for word in get_args(kind)}
        self._shortcuts = Shortcuts(types, jagged, growing or {})
        self._bypass, self.fixed_launch = Bypass(self._shortcuts), self._shortcuts.fixed_launch
        self.registered = dispatch.register(
            f"{name}({arguments.schema()}) -> {schema_type(inspect.signature(allocate).return_annotation)}",
            self._implementation,
            lambda *values: fake(arguments(*values)),
            (*tags, torch.Tag.dynamic_output_shape) if dynamic_fake else tags,
        )
        catalog.definitions[name] = self

    def __repr__(self) -> str:
        return str(self.registered)

    def __reduce__(self) -> tuple[Any, ...]:
        return catalog.definition_of, (self.name,)

    def differentiate_with(
        self, apply: Callable[..., Any], instead: Callable[..., Shortcut | None] = lambda *arguments: None
    ) -> None:
        """`apply` is a Function's. `instead(*arguments)` may give what takes such calls in its place."""
        self._bypass.with_gradient = lambda *arguments: instead(*arguments) or for_plain_tensors(apply)
        dispatch.differentiate_with(lambda *arguments: (instead(*arguments) or apply)(*arguments), self.registered)

    def refuse_gradient(self, message: str) -> None:
        """Makes a backward pass through the op raise. Torch would only warn, and leave its arguments without one."""

        def apply(*arguments: Any) -> Tensor:
            values = (one for value in arguments for one in (value if isinstance(value, list) else [value]))
            tensors = (one for one in values if isinstance(one, Tensor))
            return ForwardOnly.apply(lambda: self(*arguments), message, *tensors)

        self.differentiate_with(apply)

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling() or is_watched() or (result := self._bypass.take(arguments)) is DECLINED:
            return self.registered(*arguments)
        return result

    def _implementation(self, *arguments: Any) -> Any:
        if (shortcut := self._shortcuts.find(arguments)) and (result := shortcut(*arguments)) is not DECLINED:
            return result
        call = self.arguments(*arguments)
        outputs = self.allocate(call)
        memory.check(vars(call))
        try:
            again = self._run_kernels(outputs, call)
        except Unserved as reason:
            fallback.report(events.FellBack(self.name, str(reason)))
        else:
            if again and not recording.listeners:  # a recording must see every call
                self._shortcuts.keep(again, arguments, outputs)
            return outputs
        fallback.copy_results(outputs, self.stock(call))
        return outputs

    def _run_kernels(self, outputs: Any, call: Call) -> Repeat | Shortcut | None:
        if isinstance(device := self.device_for(call), str):
            raise Unserved(device)
        with ExaminedBy(self._examine, call):
            if not recording.listeners:
                return self.run(device, outputs, call)
            with recording.coming_from(recording.OpCall(self.name, vars(call))):
                return self.run(device, outputs, call)

    def device_for(self, call: Call) -> Device | str:
        """Or the reason why there is none."""
        if any((value.dtype if isinstance(value, Tensor) else value) is torch.float64 for value in call):
            return fallback.NO_FLOAT64
        return fallback.device_for(self.family.name, next(iter(call)).device)

    # What a trial needs of an op.

    def _examine(self, call: Call, build: events.Build, device: CudaDevice) -> None:
        first_use.examine(self, vars(call), next(iter(call)).device, build, device)

    def results_among(self, outputs: Any, named: Named) -> list[Tensor]:
        return [*tree_leaves([] if outputs is None else outputs), *(named[name] for name in self.written)]

    def results_on(self, device: Device, named: Named) -> list[Tensor]:
        call = self.arguments(**named)
        self.run(device, outputs := self.allocate(call), call)
        return self.results_among(outputs, named)

    def results_by_reference(self, named: Named) -> list[Tensor]:
        return self.results_among(self.reference(*self.arguments(**named)), named)
