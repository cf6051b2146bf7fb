"""What a user's operator does: it allocates its results, and then runs the kernel or the reference."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.fallback import copy_results, report
from hpex_hidet._runtime import events, plans
from hpex_hidet.script import _checking
from hpex_hidet.script._kernel import Kernel
from hpex_hidet.script._launching import Launcher
from hpex_hidet.tuning._users import Expected


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _text_of(code: CodeType) -> str:
    constants = [_text_of(item) if isinstance(item, CodeType) else repr(item) for item in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


class Definition:
    """What the user gave, checked."""

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        outputs: Callable[..., Any],
        parameters: Callable[..., Any] | None,
        backward: Callable[..., Any] | None,
        reference: Callable[..., Any] | None,
    ) -> None:
        self.name, self.kernel, self._outputs = name, kernel, outputs
        self._parameters, self.backward, self.reference = parameters, backward, reference
        try:
            self.schema = torch.library.infer_schema(outputs, mutates_args=())
        except ValueError as error:
            raise TypeError(f"outputs needs annotations that give the operator's schema: {error}") from None
        parsed = torch._C.parse_schema(f"{name}{self.schema}")
        self.types = {argument.name: argument.real_type for argument in parsed.arguments}
        self.names, self.output_count = list(self.types), len(parsed.returns)
        self.tensor_names = [name for name, kind in self.types.items() if "Tensor" in str(kind)]
        if (
            not self.tensor_names
            or any(
                argument.kwarg_only or re.search(r"List\[.*Tensor", str(argument.type)) for argument in parsed.arguments
            )
            or {str(result.type) for result in parsed.returns} != {"Tensor"}
        ):
            raise TypeError(
                "outputs must take at least one tensor, no list of tensors and nothing by keyword only, and return a "
                f"Tensor or a tuple of them, got {self.schema}"
            )
        self._defaults = [parameter.default for parameter in inspect.signature(outputs).parameters.values()]
        self.saved = self._names_for(backward) if backward else ()

    def _names_for(self, backward: Callable[..., Any]) -> tuple[str, ...]:
        wanted = tuple(inspect.signature(backward).parameters)
        if not wanted or not set(wanted[1:]) <= {*self.names, "output"}:
            raise TypeError(
                f"backward must take the gradient, and then by name any of {', '.join(self.names)} and output, "
                f"got {inspect.signature(backward)}"
            )
        return wanted[1:]

    @functools.cached_property
    def outline(self) -> str:
        """Changes with all that a traced graph takes from the definition. The rest is looked up when the graph runs."""
        code = _text_of(self._outputs.__code__) if hasattr(self._outputs, "__code__") else ""
        return hashlib.sha256(repr((self.schema, self.saved, code)).encode()).hexdigest()

    def completed(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher drops the last arguments if they have their default values."""
        return *arguments, *self._defaults[len(arguments) :]

    def allocate(self, *arguments: Any) -> Any:
        tensors = {name: value for name, value in zip(self.names, arguments, strict=True) if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            checks.is_tensor(name, tensor)
            checks.is_beside(name, tensor, next(iter(tensors.values())))
        outputs = as_tuple(self._outputs(*arguments))
        if len(outputs) != self.output_count or not all(isinstance(output, Tensor) for output in outputs):
            found = ", ".join(type(output).__name__ for output in outputs)
            raise TypeError(f"{self.name}: outputs must return {self.output_count} empty tensors, got ({found})")
        if len(storages := set(map(_storage, outputs))) < len(outputs) or storages & set(
            map(_storage, tensors.values())
        ):
            raise ValueError(f"{self.name}: outputs must return new tensors, got one that shares another's memory")
        return outputs if self.output_count > 1 else outputs[0]

    def _kernel_arguments(self, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> tuple[Any, Mapping[str, Any]]:
        if self._parameters:
            given = self._parameters(*arguments, *outputs)
            return ((), given) if isinstance(given, Mapping) else (as_tuple(given), {})
        named = dict(zip(self.names, arguments, strict=True))
        constants = {name: named.pop(name) for name in self.names if name in self.kernel._constants}
        return (*named.values(), *outputs), constants

    def fallback(self, arguments: Sequence[Any]) -> events.FellBack | None:
        if self.reference is None or not (tensors := [value for value in arguments if isinstance(value, Tensor)]):
            return None
        if any(tensor.dtype is torch.float64 for tensor in tensors):
            return events.FellBack(self.name, "there are no float64 kernels")
        device = plans.device_for(tensors[0].device)
        return events.FellBack(self.name, device) if isinstance(device, str) else None

    def _answers(self, arguments: Sequence[Any], outputs: Sequence[Tensor], launcher: Launcher) -> list[Expected]:
        """The reference's results, as `parameters` would show them to the kernel."""
        assert self.reference
        pairs = list(zip(outputs, _checking.run_reference(self.reference, arguments, {}), strict=True))
        plain = [torch.empty_like(output).copy_(results[0]) for output, results in pairs]
        exact = [torch.empty_like(output, dtype=torch.float64).copy_(results[1]) for output, results in pairs]
        shown = [self.kernel._bind(*self._kernel_arguments(arguments, results)) for results in (plain, exact)]
        storages = set(map(_storage, outputs))
        names = [name for name in launcher.outputs if _storage(launcher.call.tensors[name]) in storages]
        return [Expected(name, shown[0][name], shown[1][name]) for name in names]

    def run(self, *arguments: Any) -> Any:
        outputs = as_tuple(result := self.allocate(*arguments))
        if self.reference and (fallback := self.fallback(arguments)):
            report(fallback)
            copy_results(outputs, as_tuple(self.reference(*arguments)))
            return result
        launcher = self.kernel._launcher(*self._kernel_arguments(arguments, outputs))
        written = {_storage(launcher.call.tensors[name]) for name in launcher.outputs}
        for name, value in zip(self.names, arguments, strict=True):
            if isinstance(value, Tensor) and _storage(value) in written:
                raise launcher.variant.body.location.error(f"the kernel writes to {name}, an input of {self.name}")
        if not written >= set(map(_storage, outputs)):
            raise launcher.variant.body.location.error(f"the kernel does not write every output of {self.name}")
        launcher.launch(launcher.plan(self.reference and functools.partial(self._answers, arguments, outputs)))
        return result
