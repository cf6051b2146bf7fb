"""`custom_op`: a user's kernel as an operator of torch's.

The backward pass is an operator too. So a traced graph holds neither pass's code, a backward function may launch bare
kernels, and defining the operator again changes what a compiled function runs.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import dispatch
from hpex_hidet._ops._core.autograd import Function, first_derivative
from hpex_hidet._ops._core.fallback import report
from hpex_hidet.script._body import Space
from hpex_hidet.script._definition import Definition, as_tuple
from hpex_hidet.script._kernel import Kernel

_operators: dict[str, "_Operator"] = {}


def _lookup(name: str) -> Any:
    namespace, _, short_name = name.partition("::")
    return getattr(getattr(torch.ops, namespace), short_name)


def _backward_schema(definition: Definition) -> str:
    outputs = range(definition.output_count)
    leading = [*(f"Tensor _grad{i}" for i in outputs), *(f"Tensor? _output{i}" for i in outputs), "bool[] _needed"]
    own = re.sub(r"""=(\[.*?\]|".*?"|'.*?'|[^,]*)""", "", definition.schema[1:].rpartition(") ->")[0])
    return f"({', '.join(leading)}, {own}) -> ({', '.join('Tensor' for _ in definition.tensor_names)})"


class _Operator:
    """One name in torch's dispatcher, and its latest definition."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self._was_traced = definition, False
        self._namespace, _, self._name = definition.name.partition("::")
        self._backward_name = f"_backward_of_{self._name}"
        if hasattr(getattr(torch.ops, self._namespace), self._name):
            raise ValueError(
                f"name must be new or one that custom_op made, but something else defines {definition.name}"
            )
        self._declare()
        # These outlive each schema, which keeps an old handle to the operator valid.
        self._library = library = torch.library.Library(self._namespace, "FRAGMENT")
        forward = dispatch.implement(library, self._name, self._run, self._fake)
        dispatch.implement(library, self._backward_name, self._run_backward, self._allocate_gradients)
        dispatch.differentiate_with(self._with_gradient, forward, library)

    def _declare(self) -> None:
        self._schemas = torch.library.Library(self._namespace, "FRAGMENT")
        tags = (torch.Tag.pt2_compliant_tag,)
        self._schemas.define(self._name + self.definition.schema, tags=tags)
        self._schemas.define(self._backward_name + _backward_schema(self.definition), tags=tags)

    def redefine(self, definition: Definition) -> None:
        old, self.definition = self.definition, definition
        if old.schema != definition.schema:
            self._schemas._destroy()
            self._declare()
        if self._was_traced and old.outline != definition.outline:
            self._was_traced = False
            torch.compiler.reset()

    def _run(self, *arguments: Any) -> Any:
        return self.definition.run(*self.definition.completed(arguments))

    def _fake(self, *arguments: Any) -> Any:
        config: Any = sys.modules.get("torch._inductor.config")
        if config:
            # Torch's caches on disk know an operator only by its name, and they hash this setting.
            marked = {f"torch.ops.{self._namespace}.{self._name}": self.definition.outline}
            config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, **marked}
            self._was_traced = True
        return self.definition.allocate(*self.definition.completed(arguments))

    def _with_gradient(self, *arguments: Any) -> Any:
        definition = self.definition
        arguments = definition.completed(arguments)
        if definition.reference and (fallback := definition.fallback(arguments)):
            report(fallback)
            return definition.reference(*arguments)  # which autograd differentiates by itself
        return _Differentiable.apply(self, *arguments)

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Any, Any, list[bool], dict[str, Any]]:
        """The backward operator's arguments: gradients, outputs, which gradients are needed, and the forward's own."""
        count = self.definition.output_count
        needed, *own = arguments[2 * count :]
        return (
            arguments[:count],
            arguments[count : 2 * count],
            needed,
            dict(zip(self.definition.names, own, strict=True)),
        )

    def _allocate_gradients(self, *arguments: Any) -> Any:
        grads, _, needed, own = self._split(arguments)
        pairs = zip(self.definition.tensor_names, needed, strict=True)
        results = [own[name].new_empty(own[name].shape) if wanted else grads[0].new_empty(0) for name, wanted in pairs]
        return tuple(results) if len(results) > 1 else results[0]

    def _run_backward(self, *arguments: Any) -> Any:
        definition, (grads, outputs, needed, own) = self.definition, self._split(arguments)
        if definition.backward is None:
            raise RuntimeError(f"{definition.name} has no gradient, as custom_op was given no backward")
        grad, output = (grads, outputs) if definition.output_count > 1 else (grads[0], outputs[0])
        available, names = {"output": output, **own}, definition.tensor_names
        with torch.no_grad():
            results = as_tuple(definition.backward(grad, **{name: available[name] for name in definition.saved}))
        if len(results) != len(names) or not all(isinstance(result, Tensor | None) for result in results):
            found = ", ".join(type(result).__name__ for result in results)
            raise TypeError(f"backward must return a tensor or None for each of ({', '.join(names)}), got ({found})")
        taken = {tensor.untyped_storage()._cdata for tensor in arguments if isinstance(tensor, Tensor)}
        gradients = [
            _gradient(name, own[name], result, taken) if wanted else grads[0].new_empty(0)
            for name, result, wanted in zip(names, results, needed, strict=True)
        ]
        return tuple(gradients) if len(gradients) > 1 else gradients[0]

    def forward(self, *arguments: Any) -> Any:
        return _lookup(self.definition.name).default(*arguments)

    def backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        return as_tuple(first_derivative(_lookup(f"{self._namespace}::{self._backward_name}").default, *arguments))


def _gradient(name: str, argument: Tensor, result: Tensor | None, taken: set[int]) -> Tensor:
    """As the fake promises: with the argument's shape and dtype, contiguous, and in memory of its own."""
    if result is None:
        return argument.new_zeros(argument.shape)
    if result.shape != argument.shape:
        try:
            result = result.sum_to_size(argument.shape)
        except RuntimeError:
            wanted = f"a shape that {list(argument.shape)} broadcasts to"
            raise ValueError(f"the gradient of {name} must have {wanted}, got {list(result.shape)}") from None
    is_ready = result.dtype == argument.dtype and result.is_contiguous() and not result.storage_offset()
    if not is_ready or result.untyped_storage()._cdata in taken:
        result = argument.new_empty(argument.shape).copy_(result)
    taken.add(result.untyped_storage()._cdata)
    return result


class _Differentiable(Function):
    """Saves only the tensors that the backward function names."""

    @staticmethod
    def forward(ctx: Any, operator: _Operator, *arguments: Any) -> Any:
        definition, result = operator.definition, operator.forward(*arguments)
        named = dict(zip(definition.names, arguments, strict=True))
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        ctx.operator, ctx.definition = operator, definition
        ctx.others = {name: value for name, value in named.items() if name not in tensors}
        ctx.layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        outputs = as_tuple(result) if "output" in definition.saved else (None,) * definition.output_count
        ctx.save_for_backward(*outputs, *(tensors[name] if name in definition.saved else None for name in tensors))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        definition, saved, count = ctx.definition, ctx.saved_tensors, len(grads)
        if definition.outline != ctx.operator.definition.outline:
            raise RuntimeError(f"{definition.name} has been defined differently since this forward pass; run it again")
        own = dict(ctx.others)
        for (name, (shape, dtype)), tensor in zip(ctx.layouts.items(), saved[count:], strict=True):
            own[name] = grads[0].new_zeros((), dtype=dtype).expand(shape) if tensor is None else tensor
        is_needed = dict(zip(definition.names, ctx.needs_input_grad[1:], strict=True))
        needed = [is_needed[name] for name in definition.tensor_names]
        results = ctx.operator.backward(*grads, *saved[:count], needed, *(own[name] for name in definition.names))
        gradients = dict(zip(definition.tensor_names, results, strict=True))
        return None, *(gradients[name] if is_needed[name] else None for name in definition.names)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"name must have the form 'namespace::operator', got {name!r}")
    if name.partition("::")[0] in ("aten", "prim", "prims", "hpu", "hpex_hidet"):
        raise ValueError(f"name must be in a namespace of your own, got {name!r}")


def custom_op(
    name: str,
    kernel: Kernel | Callable[..., Any],
    outputs: Callable[..., Any],
    *,
    parameters: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    space: Space | None = None,
) -> Any:
    """Registers a kernel as the operator `name`, such as "mine::add", and returns `torch.ops.mine.add`.

    `outputs` takes the operator's arguments and returns its results, empty. Its annotations give the schema.
    The kernel takes the arguments and then the results, or whatever `parameters` makes of those.
    `backward` takes the gradient and, by name, the arguments that it needs or `output`, and returns a gradient for each
    tensor argument. `reference` is the operator in plain PyTorch. `space` replaces the kernel's schedules.
    """
    _check_name(name)
    optional = {"parameters": parameters, "backward": backward, "reference": reference}
    for role, function in {"outputs": outputs, **optional}.items():
        if not callable(function) and (function is not None or role not in optional):
            raise TypeError(f"{role} must be a function, got {type(function).__name__}")
    if not isinstance(kernel, Kernel):
        kernel = Kernel(kernel, space)
    elif space is not None:
        kernel = kernel._with_space(space)
    definition = Definition(name, kernel, outputs, parameters, backward, reference)
    if name in _operators:
        _operators[name].redefine(definition)
    else:
        _operators[name] = _Operator(definition)
    return _lookup(name)
