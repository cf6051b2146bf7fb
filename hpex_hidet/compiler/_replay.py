"""Replays Inductor's code for the CPU as native calls, with no Python between its kernels and ours.

That code is a straight line of allocations, ops and C++ kernels. A tape records a copy in which all three are ops.
"""

import ctypes
import warnings
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from hpex_hidet._runtime import plans
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._cache import is_being_traced
from hpex_hidet.hpu.graphs._native import foreign
from hpex_hidet.hpu.graphs._program import Program
from hpex_hidet.hpu.graphs._recorder import Recorder
from hpex_hidet.hpu.graphs._tape import NotCapturableError, storage_key

Boxed = Callable[[list[Any]], Sequence[Any]]
"""A compiled graph. It empties the list of its inputs, so that each can be freed after its last use."""

_MOST_KINDS = 64
_MOST_SIGHTINGS = 4096


def _allocate(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


def _as_op(kernel: BuiltinFunctionType, recorder: Recorder) -> Callable[..., None]:
    """A kernel is a module's one function, which hands its arguments to the C function of the same name."""
    function = ctypes.CDLL(kernel.__self__.__file__).kernel  # type: ignore[attr-defined]
    op = foreign.as_op(ctypes.cast(function, ctypes.c_void_p).value or 0, kernel)

    def call(*arguments: Any) -> None:
        tensors = list(takewhile(lambda argument: isinstance(argument, Tensor), arguments))
        if tensors and all(type(size) is int for size in arguments[len(tensors) :]):
            op(tensors, arguments[len(tensors) :])
        else:
            recorder.fatal.append("one of its kernels takes more than tensors and sizes")
            kernel(*arguments)

    return call


def _made_of_ops(code: Any, recorder: Recorder) -> Boxed:
    """A copy, since Inductor's module may be running on another thread."""
    scope = dict(original := code.__globals__) | {"empty_strided_cpu": _allocate}

    def in_scope(function: Any) -> Any:
        return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)

    for name, value in original.items():
        if isinstance(value, BuiltinFunctionType) and value.__name__ == "kernel":
            scope[name] = _as_op(value, recorder)
        elif isinstance(value, FunctionType) and value.__globals__ is original:  # a subgraph
            scope[name] = in_scope(value)
    return MethodType(in_scope(code), code.__self__) if isinstance(code, MethodType) else in_scope(code)


def _obstacle(code: Boxed, graph: GraphModule) -> str:
    """What a tape would not notice."""
    from torch._inductor import config

    if config.cpp_wrapper or config.cpu_backend != "cpp" or "empty_strided_cpu" not in getattr(code, "__globals__", ()):
        return "Inductor's options make it other than Python that calls C++ kernels"
    moving = torch.ops.aten.set_.source_Tensor, torch.ops.aten.resize_.default
    if any(node.target in moving or "resize_storage" in str(node.target) for node in graph.graph.nodes):
        return "it changes a tensor's storage"
    return ""


class _Replay:
    """Of one kind of call. Its results are new tensors, or views of the inputs where Inductor's were."""

    def __init__(self, recorder: Recorder, arguments: Arguments, results: Sequence[Any], constants: set[int]) -> None:
        if reasons := recorder.fatal + recorder.frozen + recorder.needs_python:
            raise NotCapturableError(reasons[0])
        self._bases = [group[0] for group in arguments.by_storage()]
        self._positions = [position for position, result in enumerate(results) if isinstance(result, Tensor)]
        self._others: list[Any] = [None if isinstance(result, Tensor) else result for result in results]
        inputs = [recorder.ref(arguments.tensors[number]) for number in self._bases]
        outputs = [recorder.ref(results[position]) for position in self._positions]

        given = {ref.slot.key for ref in inputs}
        if given & constants:
            raise NotCapturableError("one of its inputs is also one of its constants")
        if {key for key, slot in recorder.slots.items() if slot.held is not None} - given - constants:
            raise NotCapturableError("it uses memory that no op has made")
        self._program = Program(recorder.steps, inputs, outputs)

        # Autograd tells results apart by identity, while a tape gives one tensor for all that are laid out alike.
        first = {ref: arguments.tensors[number] for number, ref in zip(self._bases, inputs, strict=True)}
        self._twins = [
            position
            for position, ref in zip(self._positions, outputs, strict=True)
            if first.setdefault(ref, results[position]) is not results[position]
        ]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        results = self._others.copy()
        for position, tensor in zip(self._positions, self._program([tensors[n] for n in self._bases]), strict=True):
            results[position] = tensor
        for position in self._twins:
            results[position] = results[position].detach()
        return results


class Replayed:
    """Stands for Inductor's code. A kind of call is recorded the second time that it comes, as many never do."""

    def __init__(self, code: Boxed, graph: GraphModule) -> None:
        self._code, self._obstacle, self._has_warned = code, _obstacle(code, graph), False
        self._replays: dict[Hashable, _Replay | None] = {}
        self._seen: set[Hashable] = set()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        results = None if is_being_traced() else self._replay_or_record(inputs)
        if results is None:
            return self._code(inputs)
        inputs.clear()
        return results

    def _replay_or_record(self, inputs: list[Any]) -> Sequence[Any] | None:
        if self._obstacle:
            self._warn(self._obstacle)
            return None
        try:
            arguments = Arguments(tuple(inputs), {})
        except NotCapturableError as reason:
            self._warn(reason)
            return None
        if replay := self._replays.get(arguments.key):
            return replay(arguments.tensors)
        return self._record(arguments) if self._is_due(arguments.key) else None

    def _is_due(self, key: Hashable) -> bool:
        if key in self._replays or len(self._replays) >= _MOST_KINDS or plans.is_observed():
            return False
        if key in self._seen:
            return True
        if len(self._seen) >= _MOST_SIGHTINGS:
            self._seen.clear()
        self._seen.add(key)
        return False

    def _record(self, arguments: Arguments) -> Sequence[Any]:
        code = _made_of_ops(self._code, recorder := Recorder())
        with recorder.recording():
            results = code(list(arguments.args))
        constants = (value for value in self._code.__globals__.values() if isinstance(value, Tensor))
        try:
            storages = {storage_key(tensor) for tensor in constants if tensor.layout is torch.strided}
            self._replays[arguments.key] = _Replay(recorder, arguments, results, storages)
        except NotCapturableError as reason:
            self._replays[arguments.key] = None
            self._warn(reason)
        return results

    def _warn(self, reason: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"hpex_hidet runs a compiled graph without replaying it, as {reason}", stacklevel=1)
