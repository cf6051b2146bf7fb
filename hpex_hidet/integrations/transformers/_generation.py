"""`generate` stays transformers' own loop. Inside it, the model's `forward` replays each decode step from a graph."""

import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin

from hpex_hidet._ops._core import capture
from hpex_hidet._watching import VALUES
from hpex_hidet.hpu.graphs._arguments import Arguments
from hpex_hidet.hpu.graphs._cache import is_being_traced
from hpex_hidet.hpu.graphs._state import Unwatched
from hpex_hidet.integrations.transformers._masks import decodes_with_ours
from hpex_hidet.integrations.transformers._modules import Replacement, posing_as
from hpex_hidet.integrations.transformers._room import Room, form_of, stretch_around
from hpex_hidet.integrations.transformers._steps import Forward, Steps

_STEPS = "_hpex_hidet_steps"
"""The attribute in which a model keeps its graphs."""
_MASK = "attention_mask"
_TOKENIZER = "tokenizer"  # which is for `stop_strings`, and reaches the model only because `generate` passes it on


def _is_for_one_token(value: Any) -> bool:
    return type(value) in VALUES or (type(value) is Tensor and value.shape[-1:] == (1,))


class _Request:
    """The keywords of a call that adds one token to each sequence of a growing cache."""

    def __init__(self, keywords: dict[str, Any], cache_name: str) -> None:
        self.cache_name, self.cache, self.mask = cache_name, keywords[cache_name], keywords.get(_MASK)
        self.others = {name: value for name, value in keywords.items() if name not in (cache_name, _MASK, _TOKENIZER)}
        self.batch, self.seen = len(keywords["input_ids"]), self.cache.get_seq_length()

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "_Request | None":
        names = [name for name, value in keywords.items() if type(value) is DynamicCache]
        tokens = keywords.get("input_ids")
        if len(names) != 1 or type(tokens) is not Tensor or tokens.dim() != 2 or not tokens.numel():
            return None
        request = cls(keywords, names[0])
        mask = request.mask
        is_padding = mask is None or (type(mask) is Tensor and mask.shape == (request.batch, request.seen + 1))
        return request if is_padding and all(map(_is_for_one_token, request.others.values())) else None

    def form(self) -> Hashable:
        """All that chooses a graph, but for the cache's own form. It includes torch's modes."""
        forms: list[Any] = [
            (v.shape, v.dtype, v.device) if type(v) is Tensor else (type(v), v) for v in self.others.values()
        ]
        mask = None if self.mask is None else (self.mask.dtype, self.mask.device)
        stretch = stretch_around(self.seen, self.batch)
        return stretch, self.cache_name, *self.others, *forms, mask, Arguments((), {}).key


class _Kind(NamedTuple):
    """The two forms that choose a graph."""

    request: Hashable
    cache: Hashable | None


class _Seat:
    """A cache in its room, and the tensors through which a graph takes each request."""

    def __init__(self, request: _Request, kind: _Kind) -> None:
        self.kind, self.cache = kind, weakref.ref(request.cache)
        self.room = room = Room(request.cache, stretch_around(request.seen, request.batch))
        tensors = {name: value for name, value in request.others.items() if type(value) is Tensor}
        self._inputs = {name: tensor.new_empty(tensor.shape) for name, tensor in tensors.items()}
        self._mask = None if request.mask is None else request.mask.new_zeros(request.batch, room.stretch.stop)
        self._seen = room.shelves[0].keys.new_zeros((), dtype=torch.int64)
        keywords = request.others | self._inputs | ({} if self._mask is None else {_MASK: self._mask})
        self.arguments = Arguments((room.shelves, self._seen, request.cache_name), keywords)

    def load(self, request: _Request) -> None:
        for name, tensor in self._inputs.items():
            tensor.copy_(request.others[name])
        if self._mask is not None:
            self._mask.narrow(1, 0, request.seen + 1).copy_(request.mask)
        self._seen.fill_(request.seen)

    def leave(self) -> None:
        del self.arguments
        if (cache := self.cache()) is not None:
            self.room.vacate(cache)


def _steps_of(model: nn.Module) -> Steps:
    steps: Steps | None = vars(model).get(_STEPS)
    if not (steps and steps.are_for(model)):  # a replica under `DataParallel` starts with its original's attributes
        steps = vars(model)[_STEPS] = Steps(model)
    return steps


class _Generation:
    """One call of `generate`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.seat: _Seat | None = None
        self._steps = _steps_of(model)

    def _kind(self, request: _Request) -> _Kind:
        """Afterwards there is a seat only if it holds this request's cache."""
        form = request.form()
        seat = self.seat if self.seat and self.seat.cache() is request.cache else None
        if seat and seat.kind.request == form and seat.room.holds(request.cache):
            return seat.kind
        kind = _Kind(form, form_of(request.cache, request.batch))
        if not (seat and seat.kind == kind and seat.room.takes_back(request.cache)):
            self.seat = None
        return kind

    def _take_seat(self, request: _Request, kind: _Kind) -> _Seat | None:
        try:
            self.seat = self.seat or _Seat(request, kind)
        except torch.OutOfMemoryError:  # the cache at its own length may still fit
            return None
        self.seat.load(request)
        return self.seat

    @capture.never_traced
    def step(self, forward: Forward, keywords: dict[str, Any]) -> Any:
        model, steps = self.model, self._steps
        if model.training or torch.is_grad_enabled() or is_being_traced() or not (request := _Request.of(keywords)):
            return forward(model, **keywords)
        if (kind := self._kind(request)).cache is None:
            return forward(model, **keywords)
        step = steps.get(kind)
        seat = self._take_seat(request, kind) if step or steps.is_due(kind, model) else None
        if seat and step and not step.serves(seat.arguments):
            steps.drop_stale(kind)
            seat = None
        if not seat:
            self.seat = None
            return forward(model, **keywords)
        spare = seat.room.stretch.stop - request.seen - 1
        if step and spare <= step.most_spare:
            output, is_in_room = step(seat.arguments, request.cache), True
        else:
            output, is_in_room = steps.trial(kind, forward, model, keywords, seat.arguments, spare)
        if is_in_room:
            seat.room.advance(request.cache)
        return output


class _Thread(threading.local, Unwatched):
    generation: _Generation | None = None


_thread = _Thread()


def forget(model: nn.Module) -> None:
    """Frees the model's graphs."""
    if steps := vars(model).pop(_STEPS, None):
        steps.clear()


@functools.cache
def with_fast_steps(replacement: Replacement, stock: Any) -> Replacement:
    """For a model's class."""
    if not issubclass(stock, GenerationMixin):
        return replacement
    ordinary = replacement.members["forward"]

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        current = None if arguments or torch.compiler.is_compiling() else _thread.generation
        if current is None or current.model is not self:
            return ordinary(self, *arguments, **keywords)
        return current.step(ordinary, keywords)

    def generate(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or not decodes_with_ours(self):
            return stock.generate(self, *arguments, **keywords)
        outer = _thread.generation  # an assistant model generates inside this call
        current = _thread.generation = _Generation(self)
        try:
            return stock.generate(self, *arguments, **keywords)
        finally:
            _thread.generation = outer
            if current.seat:
                current.seat.leave()

    def _apply(self: Any, *arguments: Any, **keywords: Any) -> Any:
        forget(self)  # or they would hold the weights that `to` replaces
        return stock._apply(self, *arguments, **keywords)

    def __getstate__(self: Any) -> dict[str, Any]:
        return {name: value for name, value in stock.__getstate__(self).items() if name != _STEPS}

    members = dict(forward=posing_as(ordinary, forward), generate=posing_as(stock.generate, generate))
    return Replacement(
        replacement.what, {**replacement.members, **members, "_apply": _apply, "__getstate__": __getstate__}
    )
