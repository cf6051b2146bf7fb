"""A function that records a graph for each kind of call, and replays it for the next call of that kind."""

import inspect
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from hpex_hidet._ops._core import capture
from hpex_hidet.hpu._backends import heap
from hpex_hidet.hpu.graphs import _frozen
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._backward import Unused
from hpex_hidet.hpu.graphs._call import RecordedCall, SideEffectError
from hpex_hidet.hpu.graphs._forward import CallGraph
from hpex_hidet.hpu.graphs._state import Unwatched
from hpex_hidet.hpu.graphs._tape import NotCapturableError
from hpex_hidet.hpu.graphs._tracing import can_trace

_Module = TypeVar("_Module", bound=torch.nn.Module)
_MOST_WASTED_RECORDINGS = 8  # in a row, with no replay between them
_MOST_KINDS = 512
_MOST_OWN_BYTES = 8 << 20  # of the graphs' constants, or that of `_FEW_GRAPHS` if it is more
_FEW_GRAPHS = 16

dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_being_traced() -> bool:
    """Another capture, a tracer or a transform must see the ops themselves."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active() or capture.is_under_way()


class GraphCache(Unwatched):
    """Stands for `function`, or with None for the `forward` of the module's class. A copy starts with no graphs."""

    def __init__(
        self,
        function: Callable[..., Any] | None,
        module: torch.nn.Module | None,
        max_graphs: int | None,
        unused: Unused = "none",
    ) -> None:
        self._function, self._module, self._max_graphs, self._unused = function, module, max_graphs, unused
        self._has_warned = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._graphs: dict[Hashable, CallGraph] = {}
        self._refused: set[Hashable] = set()
        self._had_side_effect: set[Hashable] = set()
        self._frozen: dict[Hashable, _frozen.Frozen] = {}
        self._own_bytes = 0
        self._turned_away: set[Hashable] = set()
        self._wasted, self._recording = 0, threading.Lock()
        self.counts = Counter[str]()

    def __getstate__(self) -> dict[str, Any]:
        fresh = object.__new__(type(self))
        fresh._start_afresh()
        return {name: value for name, value in vars(self).items() if name not in vars(fresh)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Which also gives `inspect` the signature."""
        if self._function is not None:
            return self._function
        assert self._module is not None
        return types.MethodType(type(self._module).forward, self._module)

    @property
    def __name__(self) -> str:
        return getattr(self.__wrapped__, "__name__", type(self.__wrapped__).__name__)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads this from a module's `forward`."""
        return self.__wrapped__.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def attributes(self) -> dict[str, Any]:
        """What the module gains."""
        return {"forward": self, "_replicate_for_data_parallel": self._replica}

    def _replica(self) -> torch.nn.Module:
        assert self._module is not None
        return unwrapped(type(self._module)._replicate_for_data_parallel(self._module))

    def clear_cache(self) -> None:
        """Frees every graph."""
        self._start_afresh()

    def uncaptured(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._function is not None:
            return self._function(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)  # type: ignore[union-attr]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.uncaptured(*args, **kwargs)
        return self._call_with_dynamo_off(args, kwargs) if dynamo_callback() is not None else self._call(args, kwargs)

    def _key(self, arguments: Arguments) -> Hashable:
        return arguments.key, self._module is not None and self._module.training

    def _admits(self, key: Hashable) -> bool:
        if self._max_graphs is not None:
            return len(self._graphs) < self._max_graphs
        return not self._is_full() or self._makes_room(key)

    def _is_full(self) -> bool:
        count = len(self._graphs)
        return count >= _MOST_KINDS or (count >= _FEW_GRAPHS and self._own_bytes > _MOST_OWN_BYTES)

    def _makes_room(self, key: Hashable) -> bool:
        """A kind that comes again takes the place of a graph that was never replayed."""
        if key not in self._turned_away:
            _remember(self._turned_away, key)
            return False
        idle = next((other for other, graph in list(self._graphs.items()) if not graph.was_replayed), None)
        return self._graphs.pop(idle, None) is not None

    def _keep(self, key: Hashable, graph: CallGraph) -> None:
        """Graphs that are out of date go now, as they hold the old weights and their kinds may never come again."""
        graphs = dict(self._graphs)
        if graphs and next(reversed(graphs.values())).is_stale():
            graphs = {other: each for other, each in graphs.items() if not each.is_stale()}
        oldest = next(iter(graphs.values()), graph)
        graph.own_bytes += sum(size for storage, size in graph.held_bytes.items() if storage not in oldest.held_bytes)
        self._graphs = graphs | {key: graph}
        self._own_bytes = sum(each.own_bytes for each in self._graphs.values())
        heap.trim()  # a graph's small objects come to lie between freed tensors, whose memory glibc would then keep

    def _replay(self, key: Hashable, graph: CallGraph, arguments: Arguments) -> Any:
        return graph(arguments)

    def _warn(self, reason: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self.__name__ if self._module is None else type(self._module).__name__
            warnings.warn(f"{name} runs without an HPU graph, as {reason}", stacklevel=1)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if is_being_traced():
            return None
        try:
            if torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True):
                raise NotCapturableError("it is called under checkpointing, or other hooks on saved tensors")
            return Arguments(args, kwargs)
        except NotCapturableError as error:
            self._warn(error)
            return None

    @capture.never_traced
    def _call_with_dynamo_off(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only where dynamo is off, as turning it off takes as long as a small op."""
        if not (arguments := self._arguments(args, kwargs)):
            self.counts["uncaptured"] += 1
            return self.uncaptured(*args, **kwargs)
        key = self._key(arguments)
        if self._frozen and (frozen := self._frozen.get(key)):
            return frozen.call(self._serve, key, arguments, args, kwargs)
        return self._serve(key, arguments, args, kwargs)

    def _serve(self, key: Hashable, arguments: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if graph := self._graphs.get(key):
            if graph.serves(arguments):
                self._wasted, graph.was_replayed = 0, True
                self.counts["replayed"] += 1
                return self._replay(key, graph, arguments)
            self._graphs.pop(key, None)
            if not graph.was_replayed:
                self._waste("its attributes or parameters are replaced between calls")
        may_record = self._wasted < _MOST_WASTED_RECORDINGS and key not in self._refused and self._admits(key)
        if may_record and can_trace() and (lock := self._recording).acquire(blocking=False):
            try:
                return self._record(key, arguments)
            finally:
                lock.release()
        self.counts["uncaptured"] += 1
        return self.uncaptured(*args, **kwargs)

    def _freeze(self, key: Hashable) -> None:
        if len(self._frozen) > 2 * _MOST_KINDS:
            self._frozen = {other: each for other, each in self._frozen.items() if other in self._graphs}
        self._frozen.setdefault(key, _frozen.Frozen()).keep()

    def _waste(self, reason: object) -> None:
        self._wasted += 1
        if self._wasted >= _MOST_WASTED_RECORDINGS:
            self._warn(reason)

    def _record(self, key: Hashable, arguments: Arguments, *, undoes: bool = False) -> Any:
        if _frozen.is_needed():
            self._freeze(key)
        call = RecordedCall(self.__wrapped__, self._module, arguments, undoes)
        try:
            graph = CallGraph(call, self._unused)
        except NotCapturableError as error:
            self.counts["uncaptured"] += 1
            self._waste(error)
            if isinstance(error, SideEffectError) and key not in self._had_side_effect:
                _remember(self._had_side_effect, key)
            else:
                _remember(self._refused, key)
                self._warn(error)
            return call.result
        self.counts["captured"] += 1
        self._had_side_effect.discard(key)
        result = self._replay(key, graph, arguments)
        self._keep(key, graph)
        return result


def _remember(keys: set[Hashable], key: Hashable) -> None:
    if len(keys) >= _MOST_KINDS:
        keys.clear()
    keys.add(key)


def unwrapped(copy: _Module) -> _Module:
    """Takes from a shallow copy of a module the wrappers that would run the original."""
    attributes = vars(copy)
    while isinstance(wrapper := attributes.get("forward"), GraphCache) and wrapper._module is not None:
        for name in wrapper.attributes():
            attributes.pop(name, None)
        if wrapper._function is not None:
            attributes["forward"] = wrapper._function
    return copy


def own_forward(module: torch.nn.Module, kind: type[GraphCache]) -> Callable[..., Any] | None:
    """The `forward` that was set on the module itself, if any, less a wrapper of the kind that will replace it."""
    forward: Any = vars(module).get("forward")
    return forward._function if type(forward) is kind else forward
