"""A model's decode steps as hpu's graphs: when one is worth recording, and whether it may stand for the model."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils.generic import ModelOutput

from hpex_hidet._runtime.admission import ContextLost
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._call import RecordedCall
from hpex_hidet.hpu.graphs._forward import CallGraph
from hpex_hidet.hpu.graphs._randomness import TorchState
from hpex_hidet.hpu.graphs._state import State, Unwatched
from hpex_hidet.hpu.graphs._tape import NotCapturableError
from hpex_hidet.hpu.graphs._tracing import can_trace
from hpex_hidet.integrations.transformers._room import Shelf, fixed_cache

Forward = Callable[..., Any]

_FIRST_PATIENCE, _MOST_PATIENCE = 4, 4096
_REPLAYS_TO_PAY = 32  # about what a recording costs
_MOST_GRAPHS, _MOST_COUNTS = 16, 256

_logger = logging.getLogger("hpex_hidet")


class Step:
    """A graph that takes a room's arguments, and stands for the model's `forward`."""

    def __init__(self, graph: CallGraph, key: Hashable, like: ModelOutput) -> None:
        self.graph, self._key, self.replays = graph, key, 0
        self.most_spare = -1
        """The most unused places in a room for which it is trusted. A check says little of a far emptier one."""
        self._cache_fields = [name for name, value in like.items() if isinstance(value, Cache)]

    def serves(self, arguments: Arguments) -> bool:
        return arguments.key == self._key and self.graph.serves(arguments)

    def __call__(self, arguments: Arguments, cache: Cache) -> ModelOutput:
        self.replays += 1
        output = self.graph(arguments)
        for name in self._cache_fields:
            output[name] = cache
        return output


def _has_hooks(model: nn.Module) -> bool:
    """They must see each step, once, with the cache at its true length. Transformers' own are idle unless asked."""
    inner = [*model.modules()][1:]
    hooks = [
        hook for module in inner for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]
    is_hooked = any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)
    return is_hooked or bool(nn.modules.module._has_any_global_hook()) or any("forward" in vars(m) for m in inner)


def _twin_of(model: nn.Module) -> nn.Module:
    """It shares all attributes. A graph that held the model itself would keep `del model` from freeing the weights."""
    twin = object.__new__(type(model))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def _on_fixed_cache(forward: Forward, model: nn.Module) -> Forward:
    def step(shelves: list[Shelf], seen: Tensor, cache_name: str, /, **keywords: Any) -> Any:
        cache: Any = fixed_cache(shelves, seen)
        attributes = len(vars(cache))
        output = forward(model, **keywords, **{cache_name: cache})
        if len(vars(cache)) != attributes or any(getattr(layer, "updates", 0) != 1 for layer in cache.layers):
            raise NotCapturableError("it does more to its cache than add a token to each layer")
        for name in [name for name, value in output.items() if value is cache]:
            output[name] = None
        return output

    return step


def _recorded(forward: Forward, model: nn.Module, seated: Arguments, like: Any) -> Step:
    if not isinstance(like, ModelOutput):
        raise NotCapturableError(f"it returns a {type(like).__name__}")
    call = RecordedCall(_on_fixed_cache(forward, model), model, seated, undoes=False)
    return Step(CallGraph(call, "none"), seated.key, like)


def _agree(found: Tensor, expected: Tensor, shelves: list[Shelf]) -> bool:
    """But for attention's order of summing. A model that went by its keys' length would not."""
    narrowest = max(torch.finfo(tensor.dtype).eps for tensor in (expected, shelves[0].keys, shelves[0].values))
    found, expected = found.float().nan_to_num(neginf=0), expected.float().nan_to_num(neginf=0)
    return bool((found - expected).norm() <= max(8 * narrowest, 1e-4) * (expected - expected.mean()).norm())


class Steps(Unwatched):
    """One model's graphs, by the kind of step. A kind is recorded once it has come `_patience` times."""

    def __init__(self, model: nn.Module) -> None:
        self._steps: dict[Hashable, Step] = {}
        self._counts: dict[Hashable, int] = {}
        self._patience, self._recording = _FIRST_PATIENCE, threading.Lock()
        self._model = weakref.ref(model, lambda _, steps=self._steps: steps.clear())  # type: ignore[misc]

    def are_for(self, model: nn.Module) -> bool:
        return self._model() is model

    def get(self, kind: Hashable) -> Step | None:
        if step := self._steps.pop(kind, None):
            self._steps[kind] = step  # the least recently used is first
            if step.replays == _REPLAYS_TO_PAY:  # so whatever kept graphs from paying is over
                self._patience = _FIRST_PATIENCE
        return step

    def clear(self) -> None:
        """The graphs watch the attribute that holds this, so they would otherwise wait for the collector."""
        self._steps.clear()

    def drop_stale(self, refused: Hashable) -> None:
        """All of them, as they hold weights that the model may have let go of."""
        kinds = [kind for kind, step in list(self._steps.items()) if kind == refused or step.graph.is_stale()]
        dropped = [self._steps.pop(kind, None) for kind in kinds]
        if sum(step.replays for step in dropped if step) < _REPLAYS_TO_PAY:
            self._lose_patience()

    def _lose_patience(self) -> None:
        self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def is_due(self, kind: Hashable, model: nn.Module) -> bool:
        """Counts an ordinary step of this kind."""
        if len(self._counts) >= _MOST_COUNTS:
            self._counts.clear()
        if (count := self._counts.pop(kind, 0) + 1) < self._patience:
            self._counts[kind] = count
            return False
        if _has_hooks(model):
            _logger.info("%s generates without a graph, as a module has hooks or another forward", type(model).__name__)
            return False
        return can_trace()

    def trial(
        self,
        kind: Hashable,
        forward: Forward,
        model: nn.Module,
        keywords: dict[str, Any],
        seated: Arguments,
        spare: int,
    ) -> tuple[Any, bool]:
        """Makes the step in the ordinary way, and then in the room, where it is recorded if need be.

        It returns the ordinary output, and whether the room's was the same.
        """
        known = self._steps.get(kind)
        state, random_state = None if known else State([model]), TorchState()
        output = forward(model, **keywords)
        if not self._recording.acquire(blocking=False):
            return output, False
        try:
            if state and state.has_changed():
                raise NotCapturableError("it sets an attribute or a variable")
            if state and random_state != TorchState():  # a second run would take the numbers that sampling is due
                raise NotCapturableError("it draws random numbers, as dropout does")
            step = known or _recorded(forward, _twin_of(model), seated, output)
            if not _agree(step.graph(seated)["logits"], output["logits"], seated.args[0]):
                raise NotCapturableError("its logits differ on a cache of fixed size")
        except ContextLost:
            raise
        except Exception as error:  # the ordinary step has worked, so it is the fixed cache that the model refuses
            _logger.info("%s generates without a graph, as %s", type(model).__name__, error)
            self._steps.pop(kind, None)
            self._lose_patience()
            return output, False
        finally:
            self._recording.release()
        step.most_spare = 2 * spare
        self._keep(kind, step)
        return output, True

    def _keep(self, kind: Hashable, step: Step) -> None:
        self._steps[kind] = step
        if len(self._steps) > _MOST_GRAPHS:
            oldest = self._steps.pop(next(iter(self._steps)))
            if oldest.replays < _REPLAYS_TO_PAY:
                self._lose_patience()
