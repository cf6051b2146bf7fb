"""`make_graphed_callables` and `ModuleCacher`."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hpex_hidet.hpu._arguments import check_int, check_module
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._backward import Unused
from hpex_hidet.hpu.graphs._cache import GraphCache, own_forward, unwrapped
from hpex_hidet.hpu.graphs._recorder import Recorder
from hpex_hidet.hpu.graphs._tracing import can_trace

_Module = TypeVar("_Module", bound=nn.Module)
_GRAPHS_OF_A_CALLABLE = 10


def _unused(allow_unused_input: bool) -> Unused:
    return "zeros" if allow_unused_input else "error"


class _Graphed(GraphCache):
    def __init__(self, target: Callable[..., Any], unused: Unused) -> None:
        module = target if isinstance(target, nn.Module) else None
        function = target if module is None else own_forward(module, _Graphed)
        super().__init__(function, module, _GRAPHS_OF_A_CALLABLE, unused)
        self._training = module is not None and module.training

    def _admits(self, key: Hashable) -> bool:
        return (self._module is None or self._module.training == self._training) and super()._admits(key)

    def rehearse(self, samples: Sequence[Tensor], warmups: int) -> None:
        def copies() -> list[Tensor]:
            detached = {id(sample): sample.detach().clone().requires_grad_(sample.requires_grad) for sample in samples}
            return [detached[id(sample)] for sample in samples]

        for _ in range(warmups):
            with Recorder(undoes=True).recording():
                self.uncaptured(*copies())
        if can_trace() and (arguments := self._arguments(tuple(copies()), {})):
            self._record(self._key(arguments), arguments, undoes=True)


def _check_samples(name: str, samples: object) -> None:
    if not isinstance(samples, tuple | list):
        raise TypeError(f"{name} must be a tuple of tensors, got {type(samples).__name__}")
    if others := [sample for sample in samples if not isinstance(sample, Tensor)]:
        raise TypeError(f"{name} must hold only tensors, got {type(others[0]).__name__}")


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    warmups: int = 0,
    allow_unused_input: bool = False,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    *,
    warmup: int | None = None,
) -> Any:
    """Captures the forward and backward pass of a module or function, or of each in a tuple, on sample arguments.

    The sample runs leave buffers, gradients and torch's random generators as they were. `warmup` is another name for
    `warmups`. `asynchronous`, `disable_tensor_cache` and `dry_run` have no meaning here.
    """
    if warmup is not None and warmups:
        raise TypeError("give warmups or warmup, not both")
    check_int("warmups", warmups := warmups if warmup is None else warmup, 0)
    is_one = not isinstance(callables, tuple | list)
    targets, samples = ([callables], [sample_args]) if is_one else (callables, sample_args)
    if not isinstance(samples, tuple | list) or len(samples) != len(targets):
        raise ValueError(f"sample_args must have a tuple for each of the {len(targets)} callables")
    for target, own in zip(targets, samples, strict=True):
        if not callable(target):
            raise TypeError(f"callables must be modules or functions, got {type(target).__name__}")
        _check_samples("sample_args" if is_one else "each of sample_args", own)

    wrappers = [_Graphed(target, _unused(allow_unused_input)) for target in targets]
    with ExitStack() as undo:
        for target, wrapper, own in zip(targets, wrappers, samples, strict=True):
            if isinstance(target, nn.Module):
                undo.callback(_restore, target, {name: vars(target).get(name) for name in wrapper.attributes()})
                vars(target).update(wrapper.attributes())  # first, as a graph lasts only while the attributes do
            wrapper.rehearse(own, warmups)
        undo.pop_all()
    results = [t if isinstance(t, nn.Module) else wrapper for t, wrapper in zip(targets, wrappers, strict=True)]
    return results[0] if is_one else tuple(results)


def _restore(module: nn.Module, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        vars(module)[name] = value
        if value is None:
            del vars(module)[name]


class _CachedForward(GraphCache):
    def __init__(
        self,
        module: nn.Module,
        max_graphs: int,
        unused: Unused,
        use_lfu: bool,
        accumulates: bool,
        log_every: int | None,
    ) -> None:
        super().__init__(own_forward(module, _CachedForward), module, max_graphs, unused)
        self._use_lfu, self._accumulates, self._log_every = use_lfu, accumulates, log_every
        self._iteration = -1

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._frequencies: Counter[Hashable] | None = None
        self._favourites: set[Hashable] = set()

    def attributes(self) -> dict[str, Any]:
        methods = "set_iteration_count", "capture_start", "capture_end", "is_hpugraph_tracing"
        return (
            super().attributes() | {name: getattr(self, name) for name in methods} | {"orig_forward": self.uncaptured}
        )

    def set_iteration_count(self, iter_num: int) -> None:
        check_int("iter_num", iter_num, 0)
        self._iteration = iter_num

    def capture_start(self) -> None:
        """With `use_lfu`, starts counting the kinds of call."""
        self._frequencies = Counter()

    def capture_end(self) -> None:
        """With `use_lfu`, chooses the most frequent kinds, each to be captured at its next call."""
        if self._frequencies is None:
            raise RuntimeError("capture_end() needs a capture_start() before it")
        self._favourites = {key for key, _ in self._frequencies.most_common(self._max_graphs)}
        self._frequencies = None
        if self._use_lfu:
            self._graphs = {key: graph for key, graph in self._graphs.items() if key in self._favourites}

    def is_hpugraph_tracing(self) -> bool:
        return self._recording.locked()

    def _key(self, arguments: Arguments) -> Hashable:
        key = super()._key(arguments), self._accumulates and self._iteration == 0
        if self._use_lfu and self._frequencies is not None:
            self._frequencies[key] += 1
        return key

    def _admits(self, key: Hashable) -> bool:
        return (not self._use_lfu or key in self._favourites) and super()._admits(key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self._module is not None
        if torch.compiler.is_compiling() or not (self._module.training and torch.is_grad_enabled()):
            return self.uncaptured(*args, **kwargs)
        result = self._call_with_dynamo_off(args, kwargs)
        if self._log_every and self.counts.total() % self._log_every == 0:
            counts = ", ".join(f"{self.counts[name]} {name}" for name in ("captured", "replayed", "uncaptured"))
            held = f"{len(self._graphs)} of {self._max_graphs} graphs"
            print(f"ModuleCacher of {type(self._module).__name__}: {held}; calls: {counts}")
        return result


class ModuleCacher:
    """Gives a model a graph of its forward and backward pass for each of up to `max_graphs` kinds of training call."""

    def __init__(self, max_graphs: int = 10) -> None:
        check_int("max_graphs", max_graphs, 0)
        self.max_graphs = max_graphs

    def __call__(
        self,
        model: _Module,
        use_lfu: bool = False,
        inplace: bool = True,
        allow_unused_input: bool = False,
        asynchronous: bool = False,
        have_grad_accumulation: bool = False,
        log_frequency: int = 100,
        verbose: bool = False,
        disable_tensor_cache: bool = False,
        dry_run: bool = False,
    ) -> _Module:
        """`asynchronous`, `disable_tensor_cache` and `dry_run` have no meaning here."""
        check_module("model", model)
        check_int("log_frequency", log_frequency, 1)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise TypeError("model must not be a DistributedDataParallel: apply ModuleCacher first, and DDP after it")
        model = model if inplace else unwrapped(copy.copy(model))
        unused, log_every = _unused(allow_unused_input), log_frequency if verbose else None
        forward = _CachedForward(model, self.max_graphs, unused, use_lfu, have_grad_accumulation, log_every)
        vars(model).update(forward.attributes())
        return model
