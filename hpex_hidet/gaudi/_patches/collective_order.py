"""A Gaudi orders later work after a collective by itself, so its programs often never wait for the handle.

Every function of torch.distributed ends in a method of the group, so those are what is wrapped.
"""

import functools
import sys
import threading
import weakref
from concurrent.futures import Future
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _in_flight
from hpex_hidet.gaudi._patches.replacing import Function, check, wrap, wrap_bound_method

_COLLECTIVES = (
    "_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single allgather "
    "allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base barrier "
    "broadcast gather reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced "
    "reduce_scatter_tensor_coalesced scatter"
)
_MESSAGES = "send", "recv", "recv_anysource"
_GO_BETWEENS = (
    "contextlib",
    "hpex_hidet.gaudi.",
    "torch.distributed.c10d_logger",
    "torch.distributed.distributed_c10d",
    "torch.overrides",
    "torch.utils._device",
    "typing_extensions",
    "warnings",
)

_orders: "weakref.WeakKeyDictionary[Any, _Collective]" = weakref.WeakKeyDictionary()
"""By handle."""
_dropped: list["_Message"] = []
_batches: dict[Any, list[tuple[str, list[Tensor]]]] = {}
"""For each group that is coalescing, the calls that will start together."""


class _Collective:
    """It is waited for when a tensor of it is used, or when its handle is dropped."""

    def __init__(self, work: Any, tensors: list[Tensor]) -> None:
        self._boxed = work.boxed()  # holds the work, and lets the handle go
        self._is_over = False
        self.flight = _in_flight.Flight(tensors, self.wait)
        _orders[work] = self
        weakref.finalize(work, self.dropped).atexit = False

    @property
    def work(self) -> Any:
        return dist.Work.unbox(self._boxed)

    def wait(self) -> None:
        if not self._is_over:
            self.work.wait()

    def waited(self, wait: Function) -> bool:
        """Stands in for the handle's `wait`."""
        is_done = wait()
        self._is_over = True
        self.flight.release()
        return is_done

    def follow(self, future: Any) -> None:
        """Whoever takes the future may drop the handle, and use the tensors in a callback, before the work ends."""
        self.flight.wait = future.wait
        if not card.is_gpu():  # NCCL's is complete at once, and only its `wait` orders the stream
            self._is_over = True
            future.add_done_callback(lambda _: self.flight.release())

    def dropped(self) -> None:
        if not self._is_over:
            self.flight.land()


class _Message(_Collective):
    """Dropping its handle must not wait, as the peer may be waiting for this rank's next message."""

    _arrival: Future[None] | None = None

    def __init__(self, work: Any, tensors: list[Tensor]) -> None:
        super().__init__(work, tensors)
        self.flight.guard_every_view()

    def wait(self) -> None:
        if self._arrival:
            self._arrival.result()
        else:
            super().wait()

    def waited(self, wait: Function) -> bool:
        return True if self._is_over and not card.is_gpu() else super().waited(wait)  # gloo would wait for another

    def is_complete(self) -> bool:
        return self._arrival.done() if self._arrival else self.work.is_completed()

    def dropped(self) -> None:
        if self._is_over:
            return
        _dropped.append(self)
        if not card.is_gpu():  # gloo tells only whoever waits that a message is through
            self._arrival = Future()
            threading.Thread(target=self._see_through, args=[self._arrival]).start()

    def _see_through(self, arrival: Future[None]) -> None:
        try:
            self.work.wait()
        except RuntimeError as error:
            arrival.set_exception(error)
        else:
            arrival.set_result(None)


def _clear_dropped(wait: bool) -> None:
    for message in tuple(_dropped):
        if (wait or message.is_complete()) and message in _dropped:
            _dropped.remove(message)
            message.flight.land()


def _waits_by_itself(caller: FrameType | None) -> bool:
    """Torch's own code does, in a blocking call and wherever it keeps a handle, as in FSDP."""
    if caller and caller.f_globals is vars(dist.distributed_c10d):
        name = caller.f_code.co_name
        if name in ("send", "recv") or not caller.f_locals.get("async_op", True):
            return True
    while caller and caller.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        caller = caller.f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith("torch.distributed.")


def _on_the_card(arguments: Any) -> list[Tensor]:
    return [tensor for tensor in _in_flight.tensors_in(arguments) if tensor.is_cuda == card.is_gpu()]


def _is_every_use_seen(tensors: list[Any]) -> bool:
    """Not so if autograd holds one of the tensors, or there are other views of its memory."""
    is_only_pythons = all(_in_flight.can_be_guarded(tensor) and tensor._use_count() == 1 for tensor in tensors)
    return is_only_pythons and not _in_flight.have_unknown_views(tensors)


def _snapshot(value: Any) -> Any:
    """What is sent is the value at the call, whatever is written there next."""
    if isinstance(value, list):
        return [_snapshot(item) for item in value]
    return value.detach().clone() if isinstance(value, Tensor) and _on_the_card(value) else value


def _starting(name: str, original: Function) -> Function:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        _clear_dropped(wait=False)
        _in_flight.wait_for((arguments, keywords))
        if self not in _batches and _waits_by_itself(sys._getframe().f_back):
            return original(self, *arguments, **keywords)
        if name == "send":
            arguments = tuple(map(_snapshot, arguments))
            keywords = {key: _snapshot(value) for key, value in keywords.items()}
        tensors = _on_the_card((arguments, keywords))
        can_wait_later = name in _MESSAGES or _is_every_use_seen(tensors)
        work = original(self, *arguments, **keywords)
        if self in _batches:
            _batches[self].append((name, tensors))
        elif type(work) is dist.Work and (tensors or name == "barrier"):
            if can_wait_later:
                (_Message if name in _MESSAGES else _Collective)(work, [] if name == "send" else tensors)
            else:
                work.wait()
        return work

    return wrapper


def _start_coalescing(original: Function) -> Function:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        _batches[self] = []

    return wrapper


def _end_coalescing(original: Function) -> Function:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        calls = _batches.pop(self, [])
        work = original(self, *arguments, **keywords)
        if calls and work is not None:
            if any(name in _MESSAGES for name, _ in calls):
                _Message(work, [tensor for name, tensors in calls if name != "send" for tensor in tensors])
            else:
                work.wait()
        return work

    return wrapper


def _wait(original: Function) -> Function:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> bool:
        if order := _orders.get(self):
            return order.waited(functools.partial(original, self, *arguments, **keywords))
        return original(self, *arguments, **keywords)

    return wrapper


def _get_future(original: Function) -> Function:
    def wrapper(self: Any) -> Any:
        future = original(self)
        if order := _orders.get(self):
            order.follow(future)
        return future

    return wrapper


def _shutdown(original: Function) -> Function:
    def wrapper(self: Any) -> None:
        _clear_dropped(wait=True)
        original(self)

    return wrapper


def _waiting_first(original: Function) -> Function:
    """For TorchScript and autograd's incoming gradients, which take tensors without asking `__torch_function__`."""

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        _in_flight.wait_for((arguments, keywords))
        return original(*arguments, **keywords)

    return wrapper


def install() -> None:
    if not dist.is_available():
        return
    check(hasattr(dist.Work, "boxed"), "a handle's work can outlive it")
    for owner in (dist.ProcessGroup, torch._C._distributed_c10d.Backend):
        for name in (*_COLLECTIVES.split(), *_MESSAGES):
            if name in vars(owner):
                wrap_bound_method(owner, name, functools.partial(_starting, name))
        wrap_bound_method(owner, "_start_coalescing", _start_coalescing)
        wrap_bound_method(owner, "_end_coalescing", _end_coalescing)
    wrap_bound_method(dist.ProcessGroup, "shutdown", _shutdown)
    wrap_bound_method(dist.Work, "wait", _wait)
    wrap_bound_method(dist.Work, "get_future", _get_future)
    for scripted in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        wrap_bound_method(scripted, "__call__", _waiting_first)
    wrap(torch.autograd, "_make_grads", _waiting_first)
