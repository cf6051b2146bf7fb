"""`wrap_in_hpu_graph`, for a module and for a function."""

import functools
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FunctionType
from typing import Any, TypeVar

import torch

from hpex_hidet.hpu._arguments import check_int, check_module
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._cache import GraphCache, dynamo_callback, own_forward
from hpex_hidet.hpu.graphs._forward import CallGraph

_Module = TypeVar("_Module", bound=torch.nn.Module)


class _Wrapper(GraphCache):
    def __init__(
        self,
        function: Callable[..., Any] | None,
        module: torch.nn.Module | None,
        max_graphs: int | None,
        disable_tensor_cache: bool,
    ) -> None:
        if max_graphs is not None:
            check_int("max_graphs", max_graphs, 0)
        super().__init__(function, module, max_graphs)
        variable = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
        self._keeps_results = not disable_tensor_cache if variable is None else variable != "1"

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._last_results: dict[Hashable, Any] = {}
        """Of the latest call alone, or they would grow with every new shape."""

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"clear_cache": self.clear_cache, "clear_inputs": self.clear_inputs}

    def clear_inputs(self) -> None:
        """Lets go of the callers' tensors. The graphs stay."""
        self._last_results.clear()

    def __call__(
        self,
        /,
        *args: Any,
        bypass_hpu_graphs: bool = False,
        warmup_mode: bool = False,
        cache_tensors_list: object = None,
        **kwargs: Any,
    ) -> Any:
        if bypass_hpu_graphs or torch.compiler.is_compiling():
            return self.uncaptured(*args, **kwargs)
        if warmup_mode and (arguments := self._arguments(args, kwargs)):
            with suppress(KeyError):
                return self._last_results[self._key(arguments)]
        return self._call_with_dynamo_off(args, kwargs) if dynamo_callback() is not None else self._call(args, kwargs)

    def _replay(self, key: Hashable, graph: CallGraph, arguments: Arguments) -> Any:
        self._last_results.clear()
        result = graph(arguments)
        if self._keeps_results and not graph.backward:  # whose results would keep every saved tensor alive
            self._last_results[key] = result
        return result


def wrap_in_hpu_graph(
    module: _Module,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> _Module:
    """Makes the module's `forward` record a graph for each kind of call, and replay it afterwards.

    The module gains `clear_cache()` and `clear_inputs()`. `asynchronous` and `dry_run` have no meaning here.
    """
    check_module("module", module)
    wrapper = _Wrapper(own_forward(module, _Wrapper), module, max_graphs, disable_tensor_cache)
    vars(module).update(wrapper.attributes())
    return module


def wrap_in_hpu_graph_func(
    func: Callable[..., Any],
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Callable[..., Any]:
    """`wrap_in_hpu_graph` for a function."""
    if not callable(func):
        raise TypeError(f"func must be callable, got {type(func).__name__}")
    wrapper = _Wrapper(func, None, max_graphs, disable_tensor_cache)
    if not isinstance(func, FunctionType):  # a deep copy must get its own method or module, and shares any function
        return wrapper

    @functools.wraps(func, updated=())  # a real function, so that it can be a method
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    vars(wrapped).update(clear_cache=wrapper.clear_cache, clear_inputs=wrapper.clear_inputs)
    return wrapped
